"""export-onnx for speed benchmarks: the layout of a calibrated file in a tenth of the time, with random weights' codes
rounded to nearest. Speed does not depend on the codes. Takes export-onnx's arguments, and must not be used for real."""

import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from qwen_export.cli import main
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Quantized, row_chunks
from qwen_export.quantize.calibration import turn_blocks


def centred(matrix, bits, turned=False):
    result, middle = Quantized.empty(matrix, bits), 2 ** (bits - 1)
    block = result.codes.shape[-1]
    for rows in row_chunks(matrix):
        part = turn_blocks(matrix[rows].float(), block) if turned else matrix[rows].float()
        blocks = part.unflatten(1, (-1, block))
        result.scales[rows] = scales = (blocks.abs().amax(-1) / (middle - 1)).bfloat16().float()
        result.codes[rows], result.zeros[rows] = (blocks / scales.unsqueeze(-1)).round_().add_(middle), middle
    return replace(result, turned=turned)


class Uncalibrated:
    def __init__(self, config, ids, recipe, sensitivities):
        self.bits = recipe.bits

    def advance(self, stage):
        matrices = {name for name, weight in stage.weights.items() if weight.dim() == 2} - {"table", *FLOAT_MATRICES}
        rounded = {name: centred(stage.weights[name], self.bits, name == "down") for name in matrices}
        return replace(stage, weights=stage.weights | rounded)

    def head(self, stage):
        return stage

    def coarse_table(self, stage, bits):
        return centred(stage.weights["table"], bits)


if __name__ == "__main__":
    with (
        patch("qwen_export.quantize.plan.Calibrator", Uncalibrated),
        patch("qwen_export.quantize.samples.from_file", lambda *_: torch.zeros(1, 1)),
    ):
        sys.exit(main([*sys.argv[1:], "--calibration", __file__, "--quick-calibration", "--no-verify"]))
