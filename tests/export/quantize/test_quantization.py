"""int8 and int4: every step earns its place, and the file matches torch on the same weights."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from checkpoints import FAMILIES, export, make_checkpoint, some_ids, transformers_logits
from qwen_export.cli import main
from qwen_export.cli.evaluate import main as evaluate
from qwen_export.model.ops.base import RESCORED_TOKENS, Ops
from qwen_export.model.staged import StagedRun
from qwen_export.quantize.estimate import say_how_long
from qwen_export.quantize.gptq import Moments, add_products, round_with_feedback
from qwen_export.quantize.rotation import rotate
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.quantize.sensitivity import Sensitivity
from qwen_export.quantize.survey import Survey
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.verify.quality import divergence
from qwen_runtime import Model
from qwen_runtime.cli.bench import main as bench
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(200)
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghij \n"), 3000))
PLAIN_INT4 = ("--precision", "int4", "--no-calibration")


def loss(source, path):
    logits = (transformers_logits(source, IDS), Model(path).logits(IDS))
    return float(divergence(*map(torch.from_numpy, logits))[0].mean())


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {"tie_word_embeddings": True}), ("qwen3", {}), ("llama", {"attention_bias": True, "mlp_bias": True})],
)
def test_rotation_leaves_the_logits_as_they_were(tmp_path, family, settings):
    checkpoint = Checkpoint(str(make_checkpoint(tmp_path, family, hidden_size=72, **settings)))
    run = StagedRun(Ops(checkpoint.config), torch.tensor([IDS]))
    for stage in checkpoint.stages():
        run.advance(rotate(stage, checkpoint.config))
    np.testing.assert_allclose(run.logits[0], transformers_logits(tmp_path, IDS), atol=1e-4)


def test_feedback_beats_nearest_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    mixing = torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None]
    seen, unseen, matrix = torch.randn(2000, 256) @ mixing, torch.randn(500, 256) @ mixing, torch.randn(40, 256)
    candidates = (
        round_with_feedback(matrix, Moments(add_products(seen)), 4, torch.float32),
        round_to_nearest(matrix, 4),
    )
    with_feedback, nearest = ((unseen @ (quantized.float() - matrix).T).norm() for quantized in candidates)
    assert with_feedback < 0.7 * nearest


def test_later_rows_make_up_for_errors_that_the_model_would_feel():
    torch.manual_seed(0)
    felt, matrix = torch.randn(8, 256), torch.randn(256, 128)
    sensitivity = Sensitivity.of(torch.randn(2000, 8) @ felt)
    one_sided, two_sided = (
        (felt @ (round_with_feedback(matrix, Moments(torch.eye(128)), 4, torch.float32, own).float() - matrix)).norm()
        for own in (None, sensitivity)
    )
    assert two_sided < 0.7 * one_sided


def test_a_survey_finds_the_moments_that_calibration_would(checkpoint):
    source, ids = Checkpoint(str(checkpoint)), torch.tensor([some_ids(32, seed) for seed in range(12)])
    survey, run = Survey(source.config, ids), StagedRun(Ops(source.config), ids)
    *stages, head = source.stages()
    for stage in stages:
        survey.advance(stage)
        run.advance(stage)
    inputs = run.qwen.head_input(head.weights, run.stream).flatten(0, 1)
    expected = inputs.T @ inputs
    assert (survey.head_sums(head) - expected).norm() < 0.02 * expected.norm()  # products may be in bfloat16


def test_a_long_calibration_says_how_long(checkpoint, capsys):
    config = Checkpoint(str(checkpoint)).config
    say_how_long(config, 4)
    assert capsys.readouterr().err == ""
    say_how_long(replace(config, vocab_size=10**7), 4)
    assert re.match(r"calibration will take roughly \d+ min; --quick-calibration", capsys.readouterr().err)


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_close_to_the_original(checkpoint_of, export_of, family):
    assert loss(checkpoint_of(family), export_of(family, "--precision", "int8")) < 1e-3


def test_calibration_lowers_the_loss_and_repeats_exactly(checkpoint_of, export_of, tmp_path):
    source, calibrated = checkpoint_of("qwen3"), export_of("qwen3", "--precision", "int4")
    assert loss(source, calibrated) < 0.85 * loss(source, export_of("qwen3", *PLAIN_INT4))
    assert export(source, tmp_path / "out.onnx", "--precision", "int4").read_bytes() == calibrated.read_bytes()


def test_the_users_calibration_text_is_used(checkpoint, export_of, tmp_path, text):
    out = export(checkpoint, tmp_path / "out.onnx", "--precision", "int4", "--calibration", text)
    assert read_metadata(out).data_id != read_metadata(export_of("qwen3", "--precision", "int4")).data_id
    assert read_metadata(out).verification["kl"] < 0.1


@pytest.mark.parametrize(("precision", "words"), [("int4", "has 5 tokens"), ("int8", "int4, int5, int6 and auto only")])
def test_calibration_that_cannot_work_is_refused(checkpoint, tmp_path, text, capsys, precision, words):
    text.write_text("short")
    assert (
        main([str(checkpoint), str(tmp_path / "out.onnx"), "--precision", precision, "--calibration", str(text)]) == 1
    )
    assert words in capsys.readouterr().err


def test_the_likeliest_tokens_get_the_fine_tables_logits(checkpoint):
    source = Checkpoint(str(checkpoint))
    run = StagedRun(Ops(source.config), torch.tensor([IDS]))
    for stage in source.stages():
        run.advance(stage)
    coarse = {"coarse_table": round_to_nearest(stage.weights["table"], 4)}
    rescored = run.qwen.head(stage.weights | coarse, run.stream)
    exact = torch.isclose(rescored, run.logits, atol=1e-5)
    assert exact.gather(-1, run.logits.topk(8).indices).all()
    assert exact.sum(-1).median() == RESCORED_TOKENS


def test_rows_that_no_block_divides_stay_float(tmp_path):
    folder = make_checkpoint(tmp_path / "in", hidden_size=72, intermediate_size=50)
    assert loss(folder, export(folder, tmp_path / "out.onnx", "--precision", "int4")) < 0.02


def test_ort_eval_agrees_with_transformers(checkpoint, tiny, export_of, text, capsys):
    def figures(path):
        flags = ["--text", text, "--reference", checkpoint, "--windows", 1, "--window-size", 64, "--json"]
        assert evaluate([str(part) for part in (path, *flags)]) == 0
        return json.loads(capsys.readouterr().out)

    ids = Model(tiny)._loaded.encoder.tokenizer.encode(TEXT).ids[:64]
    logits = torch.from_numpy(transformers_logits(checkpoint, ids))
    perplexity = float(torch.nn.functional.cross_entropy(logits[32:63], torch.tensor(ids[33:])).exp())
    exact, rough = figures(tiny), figures(export_of("qwen3", *PLAIN_INT4))
    assert (exact["perplexity"], rough["reference_perplexity"]) == pytest.approx((perplexity, perplexity), rel=1e-4)
    assert (exact["tokens"], exact["top_token_agreement"]) == (31, 1)
    assert abs(exact["kl"]) < 1e-6 < 1e-3 < rough["kl"]


def test_ort_bench_reports_every_figure(tiny, capsys, kernels):
    assert bench([str(tiny), "--depths", "4,40", "--new-tokens", "3", "--kernels", kernels, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["depth"] for row in report["depths"]] == [4, 40]
    assert all(value > 0 for row in report["depths"] for value in row.values())
    assert min(report["load_seconds"], report["first_token_seconds"], report["peak_memory_bytes"]) > 0
    assert report["operators"]["PagedAttention" if kernels == "native" else "GroupQueryAttention"]["decode_ms"] > 0
    assert bench([str(tiny)]) == 0
    assert "decode tok/s" in capsys.readouterr().out
