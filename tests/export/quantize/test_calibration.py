"""Calibration takes shortcuts through the model. They must not change what it aims at."""

import pytest
import torch

from checkpoints import make_checkpoint, some_ids
from qwen_export.model.ops.base import Ops
from qwen_export.model.staged import StagedRun
from qwen_export.quantize import products
from qwen_export.quantize.calibration import Calibrator
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe

IDS = torch.tensor([some_ids(64, seed) for seed in range(16)])
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}


def updates(folder):
    """The last layer's: the original's, calibration's idea of it, the rounded model's, and its idea of that."""
    checkpoint = Checkpoint(str(folder))
    calibrator = Calibrator(checkpoint.config, IDS, Recipe("int4"))
    original, rounded = (StagedRun(Ops(checkpoint.config), IDS) for _ in range(2))
    for stage in list(checkpoint.stages())[:-1]:
        original.advance(stage)
        rounded.advance(calibrator.advance(stage))
    aimed_at, followed = calibrator._run.stream.update.chunk(2)
    return original.stream.update, aimed_at, rounded.stream.update, followed


def error(x, expected):
    return float((x - expected).norm() / expected.norm())


@pytest.mark.parametrize(("family", "settings"), [("qwen2", WINDOW), ("llama", {"mlp_bias": True}), ("qwen3_5", {})])
def test_it_follows_both_models_and_bfloat16_costs_nothing(tmp_path, monkeypatch, family, settings):
    folder, losses = make_checkpoint(tmp_path, family, **settings), []
    for factor_type, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.03)):
        monkeypatch.setattr(products, "FACTOR_TYPE", factor_type)
        original, aimed_at, rounded, followed = updates(folder)
        assert max(error(aimed_at, original), error(followed, rounded)) < tolerance
        losses.append(error(rounded, original))
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
