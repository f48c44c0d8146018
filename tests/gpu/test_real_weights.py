"""Slow on a software driver, so `make test-webgpu` leaves it to `make test-webgpu-real`."""

from devices import DEVICE
from qwen_runtime import Model


def test_a_real_model_answers(real_export):
    _, path = real_export("HuggingFaceTB/SmolLM2-135M-Instruct", "int8")
    answer = Model(path, device=DEVICE).generate("What is the capital of France?", max_new_tokens=8, temperature=0)
    assert "Paris" in answer.text
