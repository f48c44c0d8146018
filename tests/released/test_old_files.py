"""Files that a released exporter wrote open in this runtime, and give what they gave then."""

import numpy as np
import pytest

from qwen_runtime import Model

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


def test_an_embedder_gives_its_vectors(open_format2):
    model, then = open_format2("embedder")
    vectors = [*model.embed([str(then["query"])], "Find it"), *model.embed(then["texts"].tolist())]
    assert np.linalg.norm(vectors - then["vectors"], axis=1).max() < 0.02


def test_a_reranker_gives_its_scores(open_format2):
    model, then = open_format2("reranker")
    np.testing.assert_allclose(model.rerank(str(then["query"]), then["texts"].tolist()), then["scores"], atol=0.01)


def test_a_file_from_before_the_native_kernels_runs_with_a_hint(format1, caplog):
    assert Model(format1 / "int4.onnx").info.kernels == "stock"
    assert "export it again" in caplog.text
