"""Files that a released exporter wrote open in this runtime, and give what they gave then."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from qwen_runtime import Model

# At the worst position. Processors differ in how their quantized kernels round.
LIMITS = {"fp32.onnx": 1e-5, "portable.onnx": 1e-5, "int8.onnx": 0.02, "hub": 0.02}
LIMITS |= {"int4.onnx": 0.03, "single.onnx": 0.03}


@pytest.fixture(scope="module")
def format1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    shutil.unpack_archive(Path(__file__).with_name("format1.zip"), folder)
    return folder


@pytest.mark.parametrize("name", LIMITS)
def test_format_1_gives_its_logits_and_tokens(format1, name):
    model, then = Model(format1 / name), np.load((format1 / name).with_suffix(".npz"))
    prompt, tokens = then["prompt"].tolist(), then["tokens"].tolist()
    errors = np.linalg.norm(model.logits(prompt + tokens[:-1]) - then["logits"], axis=1)
    assert (errors < LIMITS[name] * np.linalg.norm(then["logits"], axis=1)).all()
    assert model.generate(prompt, max_new_tokens=len(tokens), temperature=0, ignore_eos=True).token_ids == tokens
    assert model.generate("hi", max_new_tokens=1).prompt_tokens == 21  # the template and tokenizer came too


def test_a_file_from_before_the_native_kernels_runs_with_a_hint(format1, caplog):
    assert Model(format1 / "int4.onnx").info.kernels == "stock"
    assert "export it again" in caplog.text
