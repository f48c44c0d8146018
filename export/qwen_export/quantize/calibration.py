"""Quantize each matrix on the inputs that it will really get, aiming at the outputs of the original model.

The calibration text runs through the one model definition twice over, as one batch: the first half with the original
weights and the second with the quantized ones. Only one layer's weights and activations exist at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.attention import Cache, unseen
from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.ops.base import MaskedPlace, Ops, Place, Residual, Weights, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.rope import rotate
from qwen_export.model.staged import StagedRun
from qwen_export.model.table import FLOAT_MATRICES, expert_prefix
from qwen_export.model.weights import Quantized, Stage, Weight, block_size, hadamard
from qwen_export.quantize.gptq import DAMPING, Moments, round_with_feedback
from qwen_export.quantize.products import factor, rough_product
from qwen_export.recipe import Recipe

# A sequence's first token has huge activations. Left as they are, they would drown out every other token's.
_LOUDEST_TOKEN = 4.0  # times the median norm
# The share of earlier matrices' error that each one tries to undo. Undoing all of it overfits the sample.
_CORRECTION = 0.45
# An expert sees few tokens. Its moments are damped by this much if they are as many as its columns, and more if fewer.
_EXPERT_DAMPING = 0.1


class Calibrator:
    def __init__(self, config: Config, input_ids: Tensor, recipe: Recipe) -> None:
        self._recipe, self._ops = recipe, _QuantizingOps(config, recipe.dtype)
        self._run = StagedRun(self._ops, input_ids.repeat(2, 1))

    def advance(self, stage: Stage) -> Stage:
        """The embedding as it is, or a layer with its matrices quantized."""
        quantized = self._ops.quantized = {}
        rounded = {name: weight for name, weight in stage.weights.items() if name not in FLOAT_MATRICES}
        self._ops.widths = {id(weight): self._recipe.bits_of(stage.name, name) for name, weight in rounded.items()}
        # No fixed rotation can reach what the gate puts out, so that is turned at run time.
        self._ops.turned = id(rounded["down"]) if "down" in rounded and self._recipe.int8_activations else None
        self._run.advance(stage)
        return replace(
            stage, weights={name: quantized.get(id(weight), weight) for name, weight in stage.weights.items()}
        )

    def head(self, stage: Stage, bits: int) -> Quantized:
        stream = Residual(*(part.chunk(2)[1] for part in self._run.stream if part is not None))
        inputs = Qwen(self._ops.config, Ops(self._ops.config)).head_input(stage.weights, stream).flatten(0, 1)
        return round_with_feedback(dense(stage.weights["table"]), Moments(inputs), bits, self._ops.scale_type)


class _QuantizingOps(Ops):
    def __init__(self, config: Config, scale_type: torch.dtype) -> None:
        super().__init__(config)
        self.scale_type = scale_type
        self.quantized: dict[int, Quantized] = {}  # by the identity of the original matrix
        self.widths: dict[int, int] = {}  # likewise; a matrix that has none stays in float
        self.turned: int | None = None

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        return self._multiply(x, weight, bias).float()

    def gated_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        """The widest activations are not widened, which would cost as much as gating them."""
        hidden, residual = self.norm(stream, gain)
        return self.gate_halves(self._multiply(hidden, weight, bias)), residual

    def _multiply(self, x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
        matrix = dense(weight).float()
        block, bits = block_size(matrix.shape[1]), self.widths.get(id(weight))
        if block is None or bits is None:
            return super().linear(x.float(), weight, bias)
        original, actual = factor(x).flatten(0, 1).chunk(2)
        y = original.new_empty(2, len(actual), len(matrix))
        torch.mm(original, factor(matrix).T, out=y[0])
        drift = original - actual
        if turned := id(weight) == self.turned:
            matrix, actual, drift = (turn_blocks(part, block) for part in (matrix, actual, drift))
        quantized = self._quantize(matrix, bits, actual, drift)
        torch.mm(actual, factor(quantized.float()).T, out=y[1])
        self.quantized[id(weight)] = replace(quantized, turned=turned)
        y = y.reshape(*x.shape[:2], -1)
        return y if bias is None else y.float().add_(dense(bias))

    def attention(self, qkv: Sequence[Tensor], past: Cache, place: Place, window: int | None) -> tuple[Tensor, Cache]:
        """A sequence at a time, so that its heads stay in the processor's cache."""
        assert isinstance(place, MaskedPlace)
        cos, sin = place.cos[:1], place.sin[:1]
        mask = None if window is None else ~unseen(place.positions[:1], place.columns, window)
        attended = torch.empty(*qkv[0].shape[:2], self.config.heads, self.config.head_dim)
        for row in range(len(attended)):
            q, k, v = self.heads([part[row : row + 1] for part in qkv])
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            attended[row] = heads[0].transpose(0, 1)
        return self.merge_last(attended), past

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
                own = rounded[name] = self._quantize_expert(matrix, self.widths[id(w[name])], actual, original - actual)
                self.quantized[id(w[name])] = own
                if name.endswith("gate_up"):
                    original = plain.gate_halves(plain.linear(original, matrix))
                    actual = plain.gate_halves(plain.linear(actual, own))
        halves = zip(x.chunk(2), scores.chunk(2), (w, rounded), strict=True)
        return torch.cat([plain.routed(experts, *half) for half in halves])

    def _quantize_expert(self, matrix: Tensor, bits: int, inputs: Tensor, drift: Tensor) -> Quantized:
        columns = matrix.shape[1]
        if len(inputs) == 0:  # every direction is as likely as any other, which is plain rounding
            return round_with_feedback(matrix, Moments(torch.eye(columns)), bits, self.scale_type)
        return self._quantize(matrix, bits, inputs, drift, max(DAMPING, _EXPERT_DAMPING * columns / len(inputs)))

    def _quantize(
        self, matrix: Tensor, bits: int, inputs: Tensor, drift: Tensor, damping: float = DAMPING
    ) -> Quantized:
        """`drift` is the original model's inputs, less these."""
        volume = volumes(inputs)
        inputs = inputs * volume
        moments = Moments(inputs, damping)
        weighted = inputs.mul_(volume).T
        # Least squares: the change of weights that best maps the actual inputs to the original outputs.
        if len(matrix) > matrix.shape[1]:  # either order gives the same; this one keeps to the narrow side
            change = rough_product(moments.solve(rough_product(weighted, drift).float()), matrix.T)
        else:
            change = moments.solve(rough_product(weighted, rough_product(drift, matrix.T)).float())
        return round_with_feedback(matrix.add(change.T, alpha=_CORRECTION), moments, bits, self.scale_type)


def volumes(inputs: Tensor) -> Tensor:
    norms: Tensor = inputs.norm(dim=1, keepdim=True).float().clamp(min=1e-20)
    return (_LOUDEST_TOKEN * norms.median() / norms).clamp(max=1)


def turn_blocks(x: Tensor, block: int) -> Tensor:
    return (x.reshape(-1, block) @ hadamard(block).to(x.dtype)).reshape(x.shape)
