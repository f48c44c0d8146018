"""Which weights get which treatment."""

from torch import Tensor

from qwen_export.ops.base import dense
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.recipe import Recipe
from qwen_export.weights import Quantized, Stage

_TABLE_BITS = 8


class Converter:
    """Turns each stage of a checkpoint, in order, into the weights that the graph will hold."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def convert(self, stage: Stage) -> Stage:
        weights = {name: self._round(name, dense(weight)) for name, weight in stage.weights.items()}
        return Stage(stage.name, weights, stage.layer)

    def _round(self, name: str, weight: Tensor) -> Tensor | Quantized:
        bits = self._recipe.bits
        if bits is None or weight.dim() == 1:
            return weight
        return round_to_nearest(weight, _TABLE_BITS if name == "table" else bits, self._recipe.dtype)
