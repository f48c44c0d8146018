"""A recurrent state cannot be cut back, yet reuse, drafts and cancelling give the tokens of a solo run."""

import pytest

from checkpoints import some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from scripted import draft_from, engine_of, finish, spy_on_steps, start

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(params=[(), ("--precision", "int8")], ids=["stock fp32", "native int8"])
def path(request, export_of):
    return export_of("qwen3_5", *request.param)


def solo(path, prompt, count):
    return Model(path).generate(prompt, max_new_tokens=count, speculate=False, **GREEDY).token_ids


def test_a_batch_with_a_cancelled_request(path):
    model, prompts = Model(path, slots=3), [some_ids(length, length) for length in (1, 9, 300, 40, 41)]
    requests = [start(model, prompt, max_new_tokens=12, **GREEDY) for prompt in prompts]
    for _ in range(4):
        engine_of(model).step()
    requests.pop(1).cancel()
    assert finish(model, *requests) == [solo(path, prompt, 12) for prompt in prompts[:1] + prompts[2:]]
    assert model.generate(prompts[1], max_new_tokens=12, **GREEDY).token_ids == solo(path, prompts[1], 12)


def test_right_and_wrong_drafts(path):
    model, prompt = Model(path), some_ids(30)
    expected, steps = solo(path, prompt, 40), spy_on_steps(model)
    request = start(model, prompt, max_new_tokens=40, **GREEDY)
    draft_from(request, expected, length=3, wrong_every=7)
    assert finish(model, request) == [expected]
    assert sum(step.rows > 1 for step in steps) > 5
    assert len(steps) < 40


@pytest.mark.parametrize("dropped", [0, 4], ids=["continued", "think block dropped"])
def test_a_second_turn_does_not_read_the_history_again(path, dropped):
    model, first = Model(path), some_ids(100)
    answer = model.generate(first, max_new_tokens=10, **GREEDY).token_ids
    second = (first[:-dropped] if dropped else first + answer) + some_ids(20, 1)
    result = model.generate(second, max_new_tokens=10, **GREEDY)
    assert result.cached_tokens >= (90 if dropped else 109)
    assert result.token_ids == solo(path, second, 10)


def test_chats_share_a_system_prompt_from_the_third_on(path):
    model, prompts = Model(path), [some_ids(100) + some_ids(30, seed) for seed in (1, 2, 3)]
    results = [model.generate(prompt, max_new_tokens=4, **GREEDY) for prompt in prompts]
    assert results[2].cached_tokens == 100
    assert [result.token_ids for result in results] == [solo(path, prompt, 4) for prompt in prompts]


def test_snapshots_stay_within_the_budget(path):
    state = 4 * read_metadata(path).state_floats
    model, prompts = Model(path, cache_bytes=32 * state), [some_ids(20, seed) for seed in range(7)]
    requests = [start(model, prompt, max_new_tokens=5, **GREEDY) for prompt in prompts]
    assert finish(model, *requests) == [solo(path, prompt, 5) for prompt in prompts]
    assert engine_of(model).backend.cache_bytes <= 32 * state
    with pytest.raises(InputError, match="recurrent state alone"):
        Model(path, cache_bytes=state)
