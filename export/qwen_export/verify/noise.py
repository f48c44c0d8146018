"""What rounding costs one model, which sets how far a sound computation of it may be off.

A trained model magnifies rounding. Qwen2.5's key biases are in the hundreds, so its attention scores are small
differences of huge numbers. Fixed limits would refuse it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Ops
from qwen_export.model.weights import Quantized, Weight, hadamard
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_export.verify import limits
from qwen_export.verify.errors import against_embedding, overall_error, worst_error
from qwen_export.verify.original import Original, run_original
from qwen_runtime.runners.base import Floats

_LARGEST_INT8 = 127


class Limits(NamedTuple):
    overall: float
    worst: float  # at any one position


def exact_limits(checkpoint: Checkpoint, original: Original) -> Limits:
    """For float32 arithmetic, from how far the original's own is from float64.

    The overall limit is for the logits alone. It is far the tighter, since noise gathers at a few positions of a layer.
    """
    wide = run_original(checkpoint, original.ids, original.image, torch.float64, original.routes)
    overall = overall_error(original.logits.float().numpy(), wide.logits.float().numpy())
    worst = max(map(worst_error, _compared(original), _compared(wide)))
    return Limits(_allowing(overall), _allowing(worst))


def _allowing(noise: float) -> float:
    return min(max(limits.EXACT_TOLERANCE, limits.FLOAT_NOISE_MULTIPLE * noise), limits.WIDEST_EXACT_TOLERANCE)


def _compared(original: Original) -> Iterator[Floats]:
    """Its results, in each form in which the gate compares them."""
    for name, rows in original.outputs.items():
        yield rows.float().numpy()
        yield against_embedding(original.outputs, name)
    yield original.logits.float().numpy()


def kernel_limits(config: Config, rounded: Floats, expected: Floats) -> Limits:
    """For kernels that round activations, from the logits that RoundingOps gave and those of plain float32."""
    overall, worst = (limits.KERNEL_NOISE_MULTIPLE * error(rounded, expected) for error in (overall_error, worst_error))
    least_worst = limits.WORST_MIXTURE_TOLERANCE if config.experts else limits.WORST_KERNEL_TOLERANCE
    return Limits(min(max(limits.KERNEL_TOLERANCE, overall), limits.WIDEST_KERNEL_TOLERANCE), max(least_worst, worst))


class RoundingOps(Ops):
    """The definition, with activations rounded where a recipe's kernels round them."""

    def __init__(self, config: Config, recipe: Recipe) -> None:
        super().__init__(config, recipe.dtype)
        self._recipe = recipe

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if self._recipe.int8_activations and isinstance(weight, Quantized):
            x = _in_8_bits(x, weight)
        return self._narrowed(super().linear(self._narrowed(x), weight, bias))

    def _narrowed(self, x: Tensor) -> Tensor:
        return x.to(self._recipe.dtype).float()


def _in_8_bits(x: Tensor, weight: Quantized) -> Tensor:
    """In the weight's blocks, as its stored columns take the inputs."""
    size, order = weight.codes.shape[-1], weight.order
    turn = hadamard(size) if weight.turned else torch.eye(size)
    blocks = (x if order is None else x[..., order]).unflatten(-1, (-1, size)) @ turn
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / _LARGEST_INT8
    rounded: Tensor = ((blocks / steps).round() * steps @ turn).flatten(-2)
    return rounded if order is None else rounded[..., order.argsort()]
