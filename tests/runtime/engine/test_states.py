"""A recurrent state cannot be cut back, yet reuse, drafts and cancelling give the tokens of a solo run."""

import functools

import pytest

from checkpoints import some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from scripted import draft_from, engine_of, finish, spy_on_steps, start
from templates import model_with

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def path(export_of, kernels):
    return export_of("qwen3_5", *(("--precision", "int8") if kernels == "native" else ()))


@pytest.fixture
def load(path, kernels):
    return functools.partial(Model, path, kernels=kernels)


def solo(load, prompt, count):
    return load().generate(prompt, max_new_tokens=count, speculate=False, **GREEDY).token_ids


def test_a_batch_with_a_cancelled_request(load):
    model, prompts = load(slots=3), [some_ids(length, length) for length in (1, 9, 300, 40, 41)]
    requests = [start(model, prompt, max_new_tokens=12, **GREEDY) for prompt in prompts]
    for _ in range(4):
        engine_of(model).step()
    requests.pop(1).cancel()
    assert finish(model, *requests) == [solo(load, prompt, 12) for prompt in prompts[:1] + prompts[2:]]
    assert model.generate(prompts[1], max_new_tokens=12, **GREEDY).token_ids == solo(load, prompts[1], 12)


def test_right_and_wrong_drafts(load):
    model, prompt = load(), some_ids(30)
    expected, steps = solo(load, prompt, 40), spy_on_steps(model)
    request = start(model, prompt, max_new_tokens=40, **GREEDY)
    draft_from(model, request, expected, length=3, wrong_every=7)
    assert finish(model, request) == [expected]
    assert sum(step.rows > 1 for step in steps) > 5
    assert len(steps) < 40
    if model.info.kernels == "native":  # the right part of a draft is not fed again
        assert sum(step.new - step.rows for step in steps) < len(prompt)


@pytest.mark.parametrize("dropped", [0, 4], ids=["continued", "think block dropped"])
def test_a_second_turn_does_not_read_the_history_again(load, dropped):
    model, first = load(), some_ids(100)
    answer = model.generate(first, max_new_tokens=10, **GREEDY).token_ids
    second = (first[:-dropped] if dropped else first + answer) + some_ids(20, 1)
    result = model.generate(second, max_new_tokens=10, **GREEDY)
    assert result.cached_tokens >= (90 if dropped else 109)
    assert result.token_ids == solo(load, second, 10)


def test_chats_share_a_system_prompt_from_the_third_on(load):
    model, prompts = load(), [some_ids(100) + some_ids(30, seed) for seed in (1, 2, 3)]
    results = [model.generate(prompt, max_new_tokens=4, **GREEDY) for prompt in prompts]
    assert results[2].cached_tokens == 100
    assert [result.token_ids for result in results] == [solo(load, prompt, 4) for prompt in prompts]


def test_snapshots_stay_within_the_budget(path, load):
    state = 4 * read_metadata(path).state_floats
    model, prompts = load(cache_bytes=32 * state), [some_ids(20, seed) for seed in range(7)]
    requests = [start(model, prompt, max_new_tokens=5, **GREEDY) for prompt in prompts]
    assert finish(model, *requests) == [solo(load, prompt, 5) for prompt in prompts]
    assert engine_of(model).runner.store.size <= 32 * state
    with pytest.raises(InputError, match="recurrent state alone"):
        load(cache_bytes=state)


@pytest.mark.parametrize("slots", [1, 8])
def test_a_prompt_is_read_once_for_all_the_endings_that_are_scored(load, slots):
    model, prompt, endings = load(slots=slots), some_ids(300), [[1], [2, 3], [4, 5, 6], [7]]
    steps = spy_on_steps(model)
    scores = model.score(prompt, endings)
    assert sum(step.new for step in steps) < 300 + 4 * 4
    assert scores == pytest.approx([load().score(prompt, [ending])[0] for ending in endings], abs=1e-4)


# As Qwen3.5's does, it shows the thinking of the turns since the last question, and of no others.
FORGETFUL = (
    "{% set seen = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > seen.question %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
)


@pytest.mark.parametrize(("slots", "tool_steps"), [(8, 18), (1, 3)])
def test_a_new_question_after_a_tool_loop_starts_from_the_old_one(path, kernels, load, monkeypatch, slots, tool_steps):
    model = model_with(monkeypatch, path, {"slots": slots, "kernels": kernels}, chat_template=FORGETFUL)
    messages = [{"role": "user", "content": "Read all of this. " * 15}]
    asked = model.generate(messages, max_new_tokens=3, **GREEDY).prompt_tokens
    for step in range(tool_steps):
        messages += [{"role": "assistant", "content": f"call {step}"}, {"role": "tool", "content": f"result {step}"}]
        result = model.generate(messages, max_new_tokens=3, **GREEDY)
        assert result.prompt_tokens - result.cached_tokens < 70
    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "And now?"}]
    result = model.generate(messages, max_new_tokens=5, **GREEDY)
    assert result.cached_tokens >= asked - 6
    assert result.token_ids == solo(load, model.tokenize(messages), 5)
