"""Each family and precision on a GPU, against transformers or the CPU. Loading a model also runs its probes."""

import numpy as np
import pytest

from checkpoints import FAMILIES, NEWER_FAMILIES, export, make_checkpoint, some_ids, transformers_logits
from devices import DEVICE
from qwen_export.verify.errors import errors_by_position
from qwen_export.verify.native import run_exactly
from qwen_export.verify.probe import probe_ids, run_probe
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata
from scripted import engine_of
from seeing import picture, user
from trained import make_trained_checkpoint

LIMIT = 0.005  # attention is in 16 bits
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}


def assert_the_gates_steps_give(path, logits_of):
    """A prefill, a second chunk, and two sequences that decode as a batch. Rounding may swap an expert, rarely."""
    metadata = read_metadata(path)
    positions, logits = run_probe(engine_of(Model(path, device=DEVICE)).runner, ids := probe_ids(metadata))
    errors = errors_by_position(logits, logits_of(ids)[positions])
    assert np.quantile(errors, 0.9 if metadata.gpu_settings["experts"] else 1) < LIMIT


@pytest.mark.parametrize("family", [*FAMILIES, *NEWER_FAMILIES])
def test_each_family_with_a_trained_models_outliers(tmp_path, family):
    source = make_trained_checkpoint(tmp_path / "source", family)
    path = export(source, tmp_path / "out.onnx", "--no-verify")
    assert_the_gates_steps_give(path, lambda ids: transformers_logits(source, ids))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2", "--precision int8 --single-file"),
        ("qwen3", "--precision int6 --no-calibration"),
        ("qwen3", "--precision int5"),
        ("llama", "--precision int4"),
        ("qwen3_5", "--precision int4 --no-calibration"),
        ("qwen3_moe", "--precision int8"),
        ("qwen3_next", "--precision int4"),
    ],
)
def test_quantized_files_give_what_their_weights_give_on_the_cpu(tmp_path, family, flags):
    source = make_checkpoint(tmp_path / "source", family, head_dim=64, tie_word_embeddings=family == "llama")
    path = export(source, tmp_path / "out.onnx", "--no-verify", *flags.split())
    metadata = read_metadata(path)
    runner, ids = engine_of(Model(path, device=DEVICE)).runner, probe_ids(metadata)
    positions, logits = run_probe(runner, ids)
    expected = run_exactly(path, metadata, ids, ["logits"])[0][positions]
    best = np.argsort(expected)[:, -16:]  # the CPU's lower logits may come from a coarse table
    errors = errors_by_position(*(np.take_along_axis(each, best, 1) for each in (logits, expected)))
    assert np.quantile(errors, 0.9 if metadata.gpu_settings["experts"] else 1) < LIMIT
    assert Model(path, device=DEVICE).generate([5], max_new_tokens=3, ignore_eos=True).token_ids  # one token a step


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}, []),
        ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True, "vocab_size": 70_001}, []),
        ("llama", {"mlp_bias": True}, ["--precision", "fp16"]),
    ],
)
def test_other_settings(tmp_path, family, settings, flags):
    source, ids = make_checkpoint(tmp_path / "source", family, head_dim=64, **settings), some_ids(300)
    logits = Model(export(source, tmp_path / "out.onnx", "--no-verify", *flags), device=DEVICE).logits(ids)
    expected = transformers_logits(source, ids)
    assert np.linalg.norm(logits - expected) < LIMIT * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_images(seeing_export, family):
    path, question = seeing_export(family), [user("Look:", picture(64, 160), "What?")]
    options = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    ours, expected = (Model(path, device=device).generate(question, **options) for device in (DEVICE, "cpu"))
    assert ours.token_ids == expected.token_ids
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=LIMIT)


def test_an_embedder_and_a_reranker(export_of, exported_once, reranker_source):
    texts, embedder = ["The sky is blue.", "é", "long " * 30], export_of("qwen3", "--task", "embed")
    vectors = [Model(embedder, device=device).embed(texts) for device in (DEVICE, "cpu")]
    np.testing.assert_allclose(*vectors, atol=LIMIT)
    reranker = exported_once(lambda _: reranker_source, "reranker")
    scores = [Model(reranker, device=device).rerank("Why?", texts) for device in (DEVICE, "cpu")]
    np.testing.assert_allclose(*scores, atol=LIMIT)
