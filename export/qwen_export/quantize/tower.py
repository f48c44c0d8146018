"""A vision tower whose rows come out in the stream's coordinates. If the model is quantized, it has 8 bits."""

from dataclasses import replace

from qwen_export.model.ops.base import dense
from qwen_export.model.tower import STEM, merger_name
from qwen_export.model.weights import Stage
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
    if recipe.bits is None or stage.name == STEM:
        return stage
    matrices = {name: dense(weight) for name, weight in stage.weights.items() if len(weight.shape) == 2}
    return replace(
        stage, weights={**stage.weights, **{name: round_to_nearest(each, _BITS) for name, each in matrices.items()}}
    )
