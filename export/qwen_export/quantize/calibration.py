"""Quantize each matrix on the inputs that it will really get, aiming at the outputs of the original model.

The start of the calibration text runs through the one model definition twice over, as one batch: the first half with
the original weights and the second with the quantized ones. A Survey adds what the rest of the text tells. Only one
layer's weights and activations exist at a time.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qwen_export.model.config import Config, Experts
from qwen_export.model.ops.base import Ops, Residual, Weights, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.staged import StagedRun
from qwen_export.model.table import FLOAT_MATRICES, expert_prefix
from qwen_export.model.weights import Quantized, Stage, Weight, block_size, hadamard
from qwen_export.quantize.gptq import DAMPING, Moments, add_products, round_with_feedback
from qwen_export.quantize.passes import SEQUENCES_AT_ONCE, PassOps, volumes
from qwen_export.quantize.products import factor, rough_product
from qwen_export.quantize.samples import SEQUENCES
from qwen_export.quantize.sensitivity import Sensitivity
from qwen_export.quantize.survey import Survey
from qwen_export.recipe import Recipe, width_key
from qwen_runtime.for_export import return_freed_memory

# The share of earlier matrices' error that each one tries to undo. Undoing all of it overfits the sample.
_CORRECTION = 0.25
_HEAD_CORRECTION = 0.9  # the last matrix has nothing after it to unsettle
# An expert sees few tokens. Its moments are damped by this much if they are as many as its columns, and more if fewer.
_EXPERT_DAMPING = 0.1


class Calibrator:
    def __init__(
        self, config: Config, input_ids: Tensor, recipe: Recipe, sensitivities: dict[str, Sensitivity] | None = None
    ) -> None:
        """It uses up the sensitivities, to free their memory as it goes."""
        self._recipe, self._sensitivities = recipe, sensitivities or {}
        self._survey = Survey(config, input_ids[SEQUENCES:])
        self._ops = _QuantizingOps(config, recipe.scale_type, self._survey)
        self._run = StagedRun(self._ops, input_ids[:SEQUENCES].repeat(2, 1))

    def advance(self, stage: Stage) -> Stage:
        """The embedding as it is, or a layer with its matrices quantized."""
        quantized = self._ops.quantized = {}
        rounded = {name: weight for name, weight in stage.weights.items() if name not in FLOAT_MATRICES}
        self._ops.widths = {id(weight): self._recipe.bits_of(stage.name, name) for name, weight in rounded.items()}
        self._ops.sensitivities = {
            id(weight): self._sensitivities.pop(width_key(stage.name, name), None) for name, weight in rounded.items()
        }
        # No fixed rotation can reach what the gate puts out, so that is turned at run time.
        self._ops.turned = id(rounded["down"]) if "down" in rounded and self._recipe.int8_activations else None
        writers = ("out",) if "router" in stage.weights else ("out", "down")
        self._ops.writers = {id(rounded[name]) for name in writers if name in rounded}
        self._survey.advance(stage)
        return_freed_memory()
        self._run.advance(stage)
        return replace(
            stage, weights={name: quantized.get(id(weight), weight) for name, weight in stage.weights.items()}
        )

    def head(self, stage: Stage) -> Stage:
        """A tied head has a small matrix before its table, which is the last chance to undo some error."""
        if "gain" not in stage.weights:
            return stage
        hidden, _ = self._ops.norm(self._run.stream, stage.weights["norm"])
        original, actual = hidden.flatten(0, 1).chunk(2)
        gain = dense(stage.weights["gain"]).float()
        change = Moments(add_products(actual)).solve(actual.T @ ((original - actual) @ gain.T))
        return replace(stage, weights={**stage.weights, "gain": gain.add(change.T, alpha=_HEAD_CORRECTION)})

    def coarse_table(self, stage: Stage, bits: int) -> Quantized:
        stream = Residual(*(part.chunk(2)[1] for part in self._run.stream if part is not None))
        inputs = Qwen(self._ops.config, Ops(self._ops.config)).head_input(stage.weights, stream).flatten(0, 1)
        moments = Moments(add_products(inputs, self._survey.head_sums(stage)))
        return round_with_feedback(dense(stage.weights["table"]), moments, bits, self._ops.scale_type)


class _QuantizingOps(PassOps):
    def __init__(self, config: Config, scale_type: torch.dtype, survey: Survey) -> None:
        super().__init__(config)
        self.scale_type, self._survey = scale_type, survey
        self.quantized: dict[int, Quantized] = {}  # by the identity of the original matrix
        self.widths: dict[int, int] = {}  # likewise; a matrix that has none stays in float
        self.sensitivities: dict[int, Sensitivity | None] = {}
        self.turned: int | None = None
        self.writers: set[int] = set()  # whose outputs are added to the stream as they are
        self._stream = torch.empty(0)

    def norm(self, stream: Residual, gain: Weight) -> tuple[Tensor, Tensor]:
        hidden, self._stream = super().norm(stream, gain)
        return hidden, self._stream

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        return self._multiply(x, weight, bias, lambda y: y).float()

    def gated_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        """The widest activations are not widened, and exist for only a few sequences at a time."""
        hidden, residual = self.norm(stream, gain)
        return self._multiply(hidden, weight, bias, self.gate_halves), residual

    def _multiply(self, x: Tensor, weight: Weight, bias: Weight | None, then: Callable[[Tensor], Tensor]) -> Tensor:
        matrix = dense(weight).float()
        block, bits = block_size(matrix.shape[1]), self.widths.get(id(weight))
        if block is None or bits is None:
            return then(Ops(self.config).linear(x.float(), weight, bias))
        x = factor(x)
        quantized = self.quantized[id(weight)] = self._round(x, weight, block, bits)
        results = []
        for half, own in zip(x.chunk(2), (factor(matrix), factor(quantized.float())), strict=True):
            for part in half.split(SEQUENCES_AT_ONCE):
                results.append(then(part @ own.T if bias is None else (part @ own.T).float().add_(dense(bias))))
        return torch.cat(results)

    def _round(self, x: Tensor, weight: Weight, block: int, bits: int) -> Quantized:
        matrix, sums = dense(weight).float(), self._survey.sums.pop(id(weight), None)
        original, actual = x.flatten(0, 1).chunk(2)
        drift = original - actual
        if turned := id(weight) == self.turned:
            drift = turn_blocks(drift, block)
            matrix, actual = turn_blocks(matrix, block), turn_blocks(actual, block)
            sums = None if sums is None else turn_blocks(turn_blocks(sums, block).T, block)
        else:
            actual = actual.clone()
        owed = self._stream_error() if id(weight) in self.writers else None
        target, moments = _aim(matrix, actual, drift, owed, sums, self._survey.tokens)
        del actual, drift, owed
        quantized = round_with_feedback(target, moments, bits, self.scale_type, self.sensitivities[id(weight)])
        return replace(quantized, turned=turned)

    def _stream_error(self) -> Tensor:
        original, actual = self._stream.flatten(0, 1).chunk(2)
        return (original - actual) * volumes(actual)

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        """Each expert is fitted to the tokens that the quantized model sends it."""
        plain, rounded = Ops(self.config), {}
        chosen = scores.chunk(2)[1].topk(experts.active).indices
        for number in range(experts.count):
            original, actual = (half[(chosen == number).any(-1)] for half in x.chunk(2))
            more = self._survey.sent_to(number)
            for name in (expert_prefix(number) + "gate_up", expert_prefix(number) + "down"):
                matrix = dense(w[name]).float()
                target, moments = _aim_expert(matrix, actual, original - actual, more)
                own = round_with_feedback(target, moments, self.widths[id(w[name])], self.scale_type)
                self.quantized[id(w[name])] = rounded[name] = own
                if name.endswith("gate_up"):
                    original, more = (plain.gate_halves(plain.linear(part, matrix)) for part in (original, more))
                    actual = plain.gate_halves(plain.linear(actual, own))
        halves = zip(x.chunk(2), scores.chunk(2), (w, rounded), strict=True)
        return torch.cat([plain.routed(experts, *half) for half in halves])


def _aim(
    matrix: Tensor,
    inputs: Tensor,
    drift: Tensor,
    owed: Tensor | None = None,
    sums: Tensor | None = None,
    more_tokens: int = 0,
    damping: float = DAMPING,
) -> tuple[Tensor, Moments]:
    """The matrix to round, and its inputs' moments. It uses up the inputs.

    `drift` is the original model's inputs, less these. `owed` is the same for the stream that the outputs will join.
    `sums` are of the products of more tokens' inputs.
    """
    volume = volumes(inputs)
    inputs = inputs.float().mul_(volume)
    moments = Moments(add_products(inputs, sums), damping)
    weighted = inputs.mul_(volume).T
    # Least squares: the change of weights that best maps the actual inputs to the original outputs.
    if owed is not None:
        change = moments.solve(rough_product(weighted, rough_product(drift, matrix.T) + owed).float())
    elif len(matrix) > matrix.shape[1]:  # either order gives the same; this one keeps to the narrow side
        change = rough_product(moments.solve(rough_product(weighted, drift).float()), matrix.T)
    else:
        change = moments.solve(rough_product(weighted, rough_product(drift, matrix.T)).float())
    return matrix.add(change.T, alpha=_CORRECTION * (1 + more_tokens / len(inputs))), moments


def _aim_expert(matrix: Tensor, inputs: Tensor, drift: Tensor, more: Tensor) -> tuple[Tensor, Moments]:
    """The other tokens count as having no drift. With no tokens at all, this comes to plain rounding."""
    columns, tokens = matrix.shape[1], len(inputs) + len(more)
    if tokens == 0:
        return matrix, Moments(torch.eye(columns))
    inputs, drift = torch.cat([inputs, more]), torch.cat([drift, torch.zeros_like(more)])
    return _aim(matrix, inputs, drift, damping=max(DAMPING, _EXPERT_DAMPING * columns / tokens))


def turn_blocks(x: Tensor, block: int) -> Tensor:
    return (x.reshape(-1, block) @ hadamard(block).to(x.dtype)).reshape(x.shape)
