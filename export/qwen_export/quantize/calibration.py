"""Quantize each matrix on the inputs that it will really get, aiming at the outputs of the original model.

The calibration text runs through the one model definition twice over, as one batch: the first half with the original
weights and the second with the quantized ones. Only one layer's weights and activations exist at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.ops.base import Cache, MaskedPlace, Ops, Place, Stream, Weights, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.staged import StagedRun
from qwen_export.model.table import FLOAT_MATRICES, expert_prefix
from qwen_export.model.weights import Quantized, Stage, Weight, block_size
from qwen_export.quantize.gptq import DAMPING, Moments, round_with_feedback

_BITS = 4
# A sequence's first token has huge activations. Left as they are, they would drown out every other token's.
_LOUDEST_TOKEN = 4.0  # times the median norm
# The share of earlier matrices' error that each one tries to undo. Undoing all of it overfits the sample.
_CORRECTION = 0.45
# An expert sees few tokens. Its moments are damped by this much if they are as many as its columns, and more if fewer.
_EXPERT_DAMPING = 0.1


class Calibrator:
    def __init__(self, config: Config, input_ids: Tensor, scale_type: torch.dtype) -> None:
        self._ops = _QuantizingOps(config, scale_type)
        self._run = StagedRun(self._ops, input_ids.repeat(2, 1))

    def advance(self, stage: Stage) -> Stage:
        """The embedding as it is, or a layer with its matrices quantized."""
        quantized = self._ops.quantized = {}
        self._ops.exact = {id(stage.weights[name]) for name in FLOAT_MATRICES if name in stage.weights}
        self._run.advance(stage)
        return replace(
            stage, weights={name: quantized.get(id(weight), weight) for name, weight in stage.weights.items()}
        )

    def head(self, stage: Stage) -> Quantized:
        stream = Stream(*(part.chunk(2)[1] for part in self._run.stream if part is not None))
        inputs = Qwen(self._ops.config, Ops(self._ops.config)).head_input(stage.weights, stream).flatten(0, 1)
        return round_with_feedback(dense(stage.weights["table"]), Moments(inputs), _BITS, self._ops.scale_type)


class _QuantizingOps(Ops):
    def __init__(self, config: Config, scale_type: torch.dtype) -> None:
        super().__init__(config)
        self.scale_type = scale_type
        self.quantized: dict[int, Quantized] = {}  # by the identity of the original matrix
        self.exact: set[int] = set()

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        matrix = dense(weight).float()
        if block_size(matrix.shape[1]) is None or id(weight) in self.exact:
            return super().linear(x, weight, bias)
        original, actual = x.flatten(0, 1).chunk(2)
        quantized = self.quantized[id(weight)] = self._quantize(matrix, original, actual)
        y = x.new_empty(2, len(actual), len(matrix))
        torch.mm(original, matrix.T, out=y[0])
        torch.mm(actual, quantized.float().T, out=y[1])
        y = y.reshape(*x.shape[:2], -1)
        return y if bias is None else y.add_(dense(bias))

    def attention(self, qkv: Sequence[Tensor], past: Cache, place: Place, window: int | None) -> tuple[Tensor, Cache]:
        """A sequence at a time, so that the scores stay in the processor's cache."""
        attend, no_past = super().attention, Cache(*(part[:1] for part in past))
        assert isinstance(place, MaskedPlace)
        first = MaskedPlace(place.cos[:1], place.sin[:1], place.positions[:1], place.columns)
        rows = [attend([part[row : row + 1] for part in qkv], no_past, first, window)[0] for row in range(len(qkv[0]))]
        return torch.cat(rows), past

    def recur(
        self, net: DeltaNet, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A sequence at a time, too."""
        recur, parts = super().recur, (q, k, v, decay, strength, state)
        return torch.cat([recur(net, *(part[row : row + 1] for part in parts))[0] for row in range(len(q))]), state

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        """Each expert is fitted to the tokens that the quantized model sends it."""
        plain, rounded = Ops(self.config), {}
        chosen = scores.chunk(2)[1].topk(experts.active).indices
        for number in range(experts.count):
            original, actual = (half[(chosen == number).any(-1)] for half in x.chunk(2))
            for name in (expert_prefix(number) + "gate_up", expert_prefix(number) + "down"):
                matrix = dense(w[name]).float()
                rounded[name] = self.quantized[id(w[name])] = self._quantize_expert(matrix, original, actual)
                if name.endswith("gate_up"):
                    original, actual = (
                        plain.gate_halves(original @ matrix.T),
                        plain.gate_halves(plain.linear(actual, rounded[name])),
                    )
        halves = zip(x.chunk(2), scores.chunk(2), (w, rounded), strict=True)
        return torch.cat([plain.routed(experts, *half) for half in halves])

    def _quantize_expert(self, matrix: Tensor, original: Tensor, actual: Tensor) -> Quantized:
        columns = matrix.shape[1]
        if len(actual) == 0:  # every direction is as likely as any other, which is plain rounding
            return round_with_feedback(matrix, Moments(torch.eye(columns)), _BITS, self.scale_type)
        return self._quantize(matrix, original, actual, max(DAMPING, _EXPERT_DAMPING * columns / len(actual)))

    def _quantize(self, matrix: Tensor, original: Tensor, actual: Tensor, damping: float = DAMPING) -> Quantized:
        norms = actual.norm(dim=1, keepdim=True).clamp(min=1e-20)
        volume = (_LOUDEST_TOKEN * norms.median() / norms).clamp(max=1)
        inputs, drift = actual * volume, (original - actual).mul_(volume)
        moments = Moments(inputs, damping)
        # Least squares: the change of weights that best maps the actual inputs to the original outputs.
        change = moments.solve(torch.linalg.multi_dot([inputs.T, drift, matrix.T]))
        return round_with_feedback(matrix + _CORRECTION * change.T, moments, _BITS, self.scale_type)
