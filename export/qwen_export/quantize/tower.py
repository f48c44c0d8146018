"""A vision tower whose rows come out in the stream's coordinates. If the model is quantized, most has 8 bits."""

from dataclasses import replace

from torch import Tensor

from qwen_export.model.ops.base import dense
from qwen_export.model.tower import STEM, block_name, merger_name
from qwen_export.model.weights import Quantized, Stage, block_size
from qwen_export.quantize.calibration import turn_blocks
from qwen_export.quantize.rotation import turn
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.recipe import Recipe

_BITS = 8


def transform_tower(stage: Stage, recipe: Recipe) -> Stage:
    if not (recipe.rotated and stage.name.startswith(merger_name(0).removesuffix("0"))):
        return stage
    down, bias = dense(stage.weights["down"]), dense(stage.weights["down_bias"])
    return replace(stage, weights={**stage.weights, "down": turn(down.T).T.contiguous(), "down_bias": turn(bias)})


def round_tower(stage: Stage, recipe: Recipe) -> Stage:
    if recipe.bits is None or stage.name in (STEM, *map(block_name, range(recipe.float_tower_blocks))):
        return stage
    matrices = {name: dense(weight) for name, weight in stage.weights.items() if len(weight.shape) == 2}
    return replace(stage, weights={**stage.weights, **{name: _rounded(each) for name, each in matrices.items()}})


def _rounded(matrix: Tensor) -> Tensor | Quantized:
    """Its inputs are turned first, which spreads their few huge channels over a block before they are rounded."""
    if (block := block_size(matrix.shape[1])) is None:
        return matrix
    rounded = round_to_nearest(turn_blocks(matrix.float(), block), _BITS)
    assert isinstance(rounded, Quantized)
    return replace(rounded, turned=True)
