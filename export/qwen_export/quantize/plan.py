"""Which weights get which treatment."""

from dataclasses import replace

from torch import Tensor

from qwen_export.model.ops.base import dense
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Quantized, Stage, block_size
from qwen_export.quantize.calibration import Calibrator
from qwen_export.quantize.carry import carry
from qwen_export.quantize.foresight import look_ahead
from qwen_export.quantize.gptq import Moments, round_with_feedback
from qwen_export.quantize.rotation import rotate
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_runtime.format.contract import Task


class Converter:
    """Turns each stage of a checkpoint, in order, into the weights that the graph will hold."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, calibration_ids: Tensor | None = None) -> None:
        self._checkpoint, self._config, self._recipe = checkpoint, checkpoint.config, recipe
        self._calibrator: Calibrator | None = None
        self._head_moments: Moments | None = None
        if recipe.calibrate and calibration_ids is not None:
            sensitivities = None
            if not recipe.quick_calibration and self._config.task == Task.GENERATE:
                sensitivities, self._head_moments = look_ahead(checkpoint, calibration_ids)
            self._calibrator = Calibrator(self._config, calibration_ids, recipe, sensitivities)

    def transform(self, stage: Stage) -> Stage:
        """The changes that keep the logits. The gate holds them to that."""
        return rotate(stage, self._config) if self._recipe.rotated else stage

    def round(self, stage: Stage) -> Stage:
        """The changes that cost accuracy."""
        if self._recipe.carried:
            stage = carry(self._checkpoint, stage)
        if self._calibrator is not None:
            stage = self._calibrator.head(stage) if stage.name == "head" else self._calibrator.advance(stage)
        weights = {name: self._round(name, weight) for name, weight in stage.weights.items()}
        bits = self._recipe.head_bits
        if stage.name == "head" and bits and isinstance(weights.get("table"), Quantized):
            table = dense(stage.weights["table"])
            weights["coarse_table"] = (
                self._calibrator.coarse_table(stage, bits) if self._calibrator else round_to_nearest(table, bits)
            )
        return replace(stage, weights=weights)

    def _round(self, name: str, weight: Tensor | Quantized) -> Tensor | Quantized:
        recipe = self._recipe
        if isinstance(weight, Tensor) and recipe.bits is not None and weight.dim() == 2 and name not in FLOAT_MATRICES:
            # What a release left in float was too delicate for its own width.
            bits = 8 if recipe.carried or recipe.precision == "auto" else recipe.bits
            weight = self._round_table(weight) if name == "table" else round_to_nearest(weight, bits, recipe.scale_type)
        elif isinstance(weight, Quantized) and recipe.carried:  # a 16-bit graph holds scales in its own type
            weight = replace(weight, scales=weight.scales.to(recipe.scale_type).float())
        # Widening to float32 is exact, and is left to the writer, which does it piece by piece.
        return weight.to(recipe.dtype) if isinstance(weight, Tensor) and recipe.is_half else weight

    def _round_table(self, table: Tensor) -> Tensor | Quantized:
        """A tied table comes twice, and must come out the same."""
        bits, scale_type = self._recipe.table_bits, self._recipe.scale_type
        if bits < 8 and self._head_moments is not None and block_size(table.shape[1]):
            return round_with_feedback(table, self._head_moments, bits, scale_type)
        return round_to_nearest(table, bits, scale_type)
