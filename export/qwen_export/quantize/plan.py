"""Which weights get which treatment."""

from dataclasses import replace

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import dense
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Quantized, Stage, block_size
from qwen_export.quantize.calibration import Calibrator
from qwen_export.quantize.rotation import rotate
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.recipe import Recipe

TABLE_BITS = 8


class Converter:
    """Turns each stage of a checkpoint, in order, into the weights that the graph will hold."""

    def __init__(self, config: Config, recipe: Recipe, calibration_ids: Tensor | None = None) -> None:
        self._config, self._recipe = config, recipe
        self._calibrator = None if calibration_ids is None else Calibrator(config, calibration_ids, recipe.dtype)

    def transform(self, stage: Stage) -> Stage:
        """The changes that keep the logits. The gate holds them to that."""
        return rotate(stage, self._config) if self._recipe.rotated else stage

    def round(self, stage: Stage) -> Stage:
        """The changes that cost accuracy."""
        if self._calibrator is not None and stage.name != "head":
            stage = self._calibrator.advance(stage)
        weights = {name: self._round(name, weight) for name, weight in stage.weights.items()}
        if stage.name == "head" and self._recipe.rescored and block_size(self._config.hidden_size):
            table = dense(stage.weights["table"])
            weights["coarse_table"] = self._calibrator.head(stage) if self._calibrator else round_to_nearest(table, 4)
        return replace(stage, weights=weights)

    def _round(self, name: str, weight: Tensor | Quantized) -> Tensor | Quantized:
        recipe = self._recipe
        if isinstance(weight, Tensor) and recipe.bits is not None and weight.dim() == 2 and name not in FLOAT_MATRICES:
            weight = round_to_nearest(weight, TABLE_BITS if name == "table" else recipe.bits, recipe.dtype)
        # Widening to float32 is exact, and is left to the writer, which does it piece by piece.
        return weight.to(recipe.dtype) if isinstance(weight, Tensor) and recipe.activations != "fp32" else weight
