"""Published checkpoints. Each test skips, with the reason, if the hub does not serve its model."""

import pytest
import torch
import transformers

from checkpoints import load_transformers
from qwen_runtime import Model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMOL, "Qwen/Qwen2.5-0.5B", "Qwen/Qwen3-0.6B"]
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "Translate 'good morning' into 中文 🙂"]
# From the golden files of onnxruntime/mobius.
POEMS = {
    "Qwen/Qwen3-0.6B": "330 785 17788 374 264 17846 11 264 17846 11 358 1490 847 1828 21844 13 358 1079 264 17846",
    "Qwen/Qwen2.5-0.5B": "4710 29 715 29 220 358 1079 264 883 315 279 1879 11 2303 29 220 358 1079 264 883",
}


@pytest.mark.parametrize("repository", MODELS)
def test_fp32_gives_the_greedy_tokens_of_transformers(real_export, repository, kernels):
    folder, path = real_export(repository, "fp32")
    ours, theirs, tokenizer = (
        Model(path, kernels=kernels),
        load_transformers(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        expected = theirs.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[0, len(ids) :].tolist()
        result = ours.generate(question, max_new_tokens=32, temperature=0)
        assert (result.prompt_tokens, result.token_ids) == (len(ids), expected)
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("repository", MODELS)
def test_int8_answers_sensibly(real_export, repository):
    model = Model(real_export(repository, "int8")[1])
    assert "Paris" in model.generate(QUESTIONS[0], max_new_tokens=32, temperature=0, think=False).text


@pytest.mark.parametrize("prompt", ["Tell me a story.", "Tell me a long story."], ids=["odd length", "even length"])
def test_a_seed_repeats_on_a_quantized_model_with_a_warm_cache(real_export, prompt):
    model = Model(real_export(SMOL, "int8")[1])
    cold, warm = (model.generate(prompt, max_new_tokens=40, temperature=0.8, seed=1) for _ in range(2))
    assert (warm.token_ids, cold.cached_tokens) == (cold.token_ids, 0)
    assert warm.cached_tokens > 0


@pytest.mark.parametrize("repository", POEMS)
def test_known_answers(real_export, repository):
    model = Model(real_export(repository, "fp32")[1])
    result = model.generate("Here is my poem:", raw=True, max_new_tokens=20, temperature=0, repetition_penalty=1)
    assert result.token_ids == [int(token) for token in POEMS[repository].split()]
