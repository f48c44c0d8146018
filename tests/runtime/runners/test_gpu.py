"""Parity on a real GPU: `make test-cuda`."""

import numpy as np
import pytest

from checkpoints import cut, export, shared_cache_logits, some_ids, transformers_logits
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.stock.cuda import cuda_installed

pytestmark = pytest.mark.skipif(not cuda_installed(), reason="needs a GPU and onnxruntime-gpu: make test-cuda")

IDS = some_ids(40)


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.005), ("bf16", 0.04), ("int8", 0.05), ("int4", 0.3)])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_logits_on_the_gpu(checkpoint_of, export_of, family, precision, limit, capture):
    path = export_of(family, "--device", "cuda", "--precision", precision)
    assert read_metadata(path).verification["verified_on_device"]
    logits = shared_cache_logits(path, cut(IDS[:20], 10) + cut(IDS[20:], 1), device="cuda", capture=capture)
    expected = transformers_logits(checkpoint_of(family), IDS)
    assert np.linalg.norm(logits - expected) < limit * np.linalg.norm(expected)


def test_a_real_model_answers(tmp_path):
    model = Model(export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out.onnx", "--device", "cuda"))
    assert "Paris" in model.generate("What is the capital of France?", max_new_tokens=32).text
