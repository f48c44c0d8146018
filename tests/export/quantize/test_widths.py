"""5 and 6 bits, and --precision auto."""

import json
from dataclasses import replace

import numpy as np
import pytest

from checkpoints import export, growing_cache_logits, some_ids, transformers_logits
from qwen_export.cli import main
from qwen_export.quantize import samples
from qwen_export.quantize.choice import Trial
from qwen_export.quantize.harm import Harms
from qwen_runtime import Model
from qwen_runtime.cli.info import main as info
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(60)


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(samples, "LENGTH", 48)


def error(logits, expected):
    """At the median position, since a mixture's routing may flip at a few."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize(("family", "flags"), [("qwen2", []), ("qwen3_5_moe", []), ("qwen3", ["--no-calibration"])])
def test_each_bit_cuts_the_error_on_both_kernels(checkpoint_of, tmp_path, family, flags):
    expected, last = transformers_logits(checkpoint_of(family), IDS), np.inf
    for precision in ("int4", "int5", "int6"):
        model = Model(path := export(checkpoint_of(family), tmp_path / "out.onnx", "--precision", precision, *flags))
        assert (model.info.kernels, model.info.precision) == ("native", precision)
        errors = [error(logits, expected) for logits in (model.logits(IDS), growing_cache_logits(path, [IDS]))]
        assert max(errors) < 0.75 * last  # in theory, half
        last = min(errors)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_5_moe", "int5 --graph portable"), ("qwen3_5", "auto --max-kl 0.01"), ("qwen3_moe", "auto --max-kl 0.01")],
)
def test_newer_families_pass_the_gate(checkpoint_of, tmp_path, family, flags):
    path = export(checkpoint_of(family), tmp_path / "out.onnx", "--precision", *flags.split())
    assert read_metadata(path).verification["kl"] < 0.1


def test_auto_keeps_within_the_budget_and_spends_no_more(checkpoint_of, tmp_path, capsys):
    origins = []
    for budget in (0.002, 0.0005):
        path = export(checkpoint_of("qwen3"), tmp_path / "out.onnx", "--precision", "auto", "--max-kl", budget)
        assert "bits on average" in capsys.readouterr().err
        assert info([str(path), "--json"]) == 0
        origins.append(origin := json.loads(capsys.readouterr().out)["origin"])
        assert budget / 3 < origin["held_out_kl"] <= budget
        assert read_metadata(path).verification["passed"]
    assert 4 < origins[0]["mean_bits"] < origins[1]["mean_bits"] < 8
    assert len(set(origins[0]["widths"].values())) > 1


def test_auto_publishes_nothing_if_no_widths_will_do(checkpoint_of, tmp_path, capsys):
    arguments = [str(checkpoint_of("qwen3")), str(tmp_path / "out.onnx"), "--precision", "auto"]
    assert main([*arguments, "--max-kl", "1e-9"]) == 1
    assert "the best was" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert main(arguments) == 2


def test_bits_go_where_they_remove_the_most_harm_for_each_byte():
    harms = Harms({"small": 1.0, "large": 1.0, "harmless": 0.001}, {"small": 1, "large": 10, "harmless": 1})
    assert harms.widths_within(1.1) == {"small": 6, "large": 4, "harmless": 4}
    assert set(harms.widths_within(0).values()) == {8}


def test_a_plain_precision_that_auto_chooses_has_that_precisions_weights(
    checkpoint_of, export_of, tmp_path, monkeypatch
):
    def take_int8(auto, harms, budget, measure):
        recipe = replace(auto, precision="int8", calibrate=False)
        return Trial(recipe, {}, 8, measure(recipe))

    monkeypatch.setattr("qwen_export.auto.choose", take_int8)
    auto = read_metadata(export(checkpoint_of("qwen3"), tmp_path / "a.onnx", "--precision", "auto", "--max-kl", 0.1))
    plain = read_metadata(export_of("qwen3", "--precision", "int8"))
    assert (auto.data_id, auto.origin["rounding"]) == (plain.data_id, plain.origin["rounding"])
    assert (auto.precision, auto.origin["mean_bits"]) == ("auto", 8)
