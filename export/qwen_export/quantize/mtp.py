"""An MTP head in the model's own coordinates. If that is quantized, the head has 8 bits: it is small."""

from dataclasses import replace

import torch

from qwen_export.model.config import Config
from qwen_export.model.ops.base import dense
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Stage
from qwen_export.quantize.rotation import gain_matrix, rotate, turn
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.recipe import Recipe

_BITS = 8


def convert_mtp(stages: list[Stage], config: Config, recipe: Recipe) -> list[Stage]:
    if recipe.exact:
        return stages
    return [_round(stage) for stage in (_rotate(stages, config) if recipe.rotated else stages)]


def _rotate(stages: list[Stage], config: Config) -> list[Stage]:
    join, layer, out = stages
    joined: dict[str, torch.Tensor] = {}
    ones = torch.ones(config.hidden_size)
    for name in ("embedding", "hidden"):  # each both reads the stream and writes it
        reading = turn(join.weights[name].float() * join.weights[f"{name}_norm"].float())
        joined |= {f"{name}_norm": ones, name: turn(reading.T).T.contiguous()}
    ending = {"norm": ones, "gain": gain_matrix(dense(out.weights["norm"]))}
    return [replace(join, weights=joined), rotate(layer, config), replace(out, weights=ending)]


def _round(stage: Stage) -> Stage:
    matrices = {name for name, weight in stage.weights.items() if len(weight.shape) == 2} - {*FLOAT_MATRICES}
    rounded = {name: round_to_nearest(dense(stage.weights[name]), _BITS) for name in matrices}
    return replace(stage, weights={**stage.weights, **rounded})
