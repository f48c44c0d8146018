"""Files that a released exporter wrote open in this runtime, and give what they gave then."""

import numpy as np
import pytest
from released_parts import adapted_score, image_logprobs, mtp_logits

from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata

# At the worst position. Processors differ in how their quantized kernels round.
LIMITS = {"fp32.onnx": 1e-5, "portable.onnx": 1e-5, "int8.onnx": 0.02, "hub": 0.02}
LIMITS |= {"int4.onnx": 0.03, "single.onnx": 0.03}


@pytest.fixture(params=["native", "stock"])
def open_format2(request, format2):
    """The model, and what it gave on the same kernels."""
    kernels = request.param
    return lambda name: (Model(format2 / f"{name}.onnx", kernels=kernels), np.load(format2 / f"{name}-{kernels}.npz"))


def assert_same_answers(model, then, limit):
    prompt, tokens = then["prompt"].tolist(), then["tokens"].tolist()
    errors = np.linalg.norm(model.logits(prompt + tokens[:-1]) - then["logits"], axis=1)
    assert (errors < limit * np.linalg.norm(then["logits"], axis=1)).all()
    assert model.generate(prompt, max_new_tokens=len(tokens), temperature=0, ignore_eos=True).token_ids == tokens
    assert model.generate("hi", max_new_tokens=1).prompt_tokens == 21  # the template and tokenizer came too


@pytest.mark.parametrize("name", LIMITS)
def test_format_1_gives_its_logits_and_tokens(format1, name):
    assert_same_answers(Model(format1 / name), np.load((format1 / name).with_suffix(".npz")), LIMITS[name])


@pytest.mark.parametrize("name", ["hybrid", "experts", "int5", "single"])
def test_the_second_release_gives_its_logits_and_tokens(open_format2, name):
    assert_same_answers(*open_format2(name), limit=0.03)


def assert_same_vectors(model, then):
    vectors = [*model.embed([str(then["query"])], "Find it"), *model.embed(then["texts"].tolist())]
    assert np.linalg.norm(vectors - then["vectors"], axis=1).max() < 0.02


def test_an_embedder_gives_its_vectors(open_format2):
    assert_same_vectors(*open_format2("embedder"))


def test_a_reranker_gives_its_scores(open_format2):
    model, then = open_format2("reranker")
    np.testing.assert_allclose(model.rerank(str(then["query"]), then["texts"].tolist()), then["scores"], atol=0.01)


@pytest.mark.parametrize("name", ["int4.onnx", "fp32.onnx"])
def test_a_file_from_before_the_native_kernels_runs_with_a_hint(format1, caplog, name):
    assert Model(format1 / name).info.kernels == "stock"
    assert "export it again" in caplog.text


def test_an_embedder_of_format_3_gives_its_vectors(format4, kernels):
    path = format4 / "embedder.onnx"
    assert read_metadata(path).format_version == 3
    assert_same_vectors(Model(path, kernels=kernels), np.load(format4 / f"embedder-{kernels}.npz"))


def test_a_compact_file_gives_its_logits_and_tokens(format4):
    assert read_metadata(format4 / "compact.onnx").format_version == 4
    assert_same_answers(Model(format4 / "compact.onnx"), np.load(format4 / "compact.npz"), limit=0.03)


def test_an_adapter_changes_what_it_changed(format4):
    adapted, plain = then = np.load(format4 / "adapter.npz")["score"]
    now = adapted_score(format4 / "compact.onnx", format4 / "compact.adapter")
    np.testing.assert_allclose(now, then, atol=abs(adapted - plain) / 5)


def test_a_tower_sees_what_it_saw(format4, kernels):
    then = np.load(format4 / "tower.npz")[kernels]
    assert np.linalg.norm(image_logprobs(format4 / "tower.onnx", kernels) - then) < np.linalg.norm(np.diff(then.T)) / 5


def test_an_mtp_head_drafts_what_it_drafted(format4):
    then = np.load(format4 / "mtp.npz")
    assert np.linalg.norm(mtp_logits(format4 / "mtp.onnx") - then["drafted"]) < 0.05 * np.linalg.norm(then["drafted"])
    assert_same_answers(Model(format4 / "mtp.onnx"), then, limit=0.03)
