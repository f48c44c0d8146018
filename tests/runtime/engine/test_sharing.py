"""What requests take over from each other, and what happens when the cache is full."""

import pytest

from checkpoints import some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.native.store import page_bytes
from qwen_runtime.runners.pacing import Pacer
from qwen_runtime.runners.stock.store import cache_bytes
from scripted import engine_of, finish, spy_on_steps, start

PLAIN = {"temperature": 0, "ignore_eos": True, "speculate": False}


@pytest.fixture
def path(export_of):
    return export_of("qwen3", "--precision", "int8")


def with_pages(path, pages, **arguments):
    return Model(path, cache_bytes=pages * page_bytes(read_metadata(path), "fp16"), **arguments)


def reused(model, prompt):
    return model.generate(prompt, max_new_tokens=1).cached_tokens


@pytest.mark.parametrize("system_tokens", [0, 1540])
def test_chats_that_take_turns_keep_their_histories(path, kernels, system_tokens):
    model, chats = Model(path, kernels=kernels), [some_ids(system_tokens) for _ in range(3)]
    for turn in range(6):
        for number, chat in enumerate(chats):
            known = len(chat) if turn or number else 0
            chat += some_ids(60, 1 + 3 * turn + number)
            result = model.generate(chat, max_new_tokens=20, **PLAIN)
            assert result.cached_tokens >= known - 4
            chat += result.token_ids


def test_a_long_request_is_served_after_a_burst_of_short_ones(path, kernels):
    budget = cache_bytes(read_metadata(path), 80, 256)
    model = Model(path, kernels=kernels, slots=80, cache_bytes=budget)
    steps = spy_on_steps(model)
    finish(model, *(start(model, [number], max_new_tokens=3, **PLAIN) for number in range(80)))
    assert max(step.spans for step in steps) == 80
    assert len(model.generate(some_ids(2000), max_new_tokens=5, **PLAIN).token_ids) == 5
    assert engine_of(model).runner.store.size <= budget


def test_eight_answers_to_one_prompt_read_it_once(path):
    model = Model(path)
    steps = spy_on_steps(model)
    finish(model, *(start(model, some_ids(700), max_new_tokens=1) for _ in range(8)))
    assert sum(step.new for step in steps) == 700 + 7


def test_one_step_holds_decodes_drafts_and_several_prompts(path):
    model = Model(path)
    talkers = [start(model, some_ids(6, seed) * 9, temperature=0, ignore_eos=True) for seed in range(2)]
    steps = spy_on_steps(model)
    for seed in range(100):
        finish(model, *(start(model, some_ids(4, 10 + 2 * seed + own), max_new_tokens=1) for own in range(2)))
    assert all(talker.generated for talker in talkers)
    assert any(step.spans == 4 and step.rows > 1 for step in steps)


def test_the_least_recently_used_pages_go_first(path):
    model, (first, second, third) = with_pages(path, 9), (some_ids(96, seed) for seed in range(3))
    for prompt in (first, second, first, third, some_ids(64, 4)):
        reused(model, prompt)
    assert reused(model, first) == 95
    assert reused(model, second) <= 32


def test_a_full_cache_puts_requests_back_and_loses_none(path):
    model, prompts = with_pages(path, 12), [some_ids(20, seed) for seed in range(6)]
    answers = finish(model, *(start(model, prompt, max_new_tokens=200, **PLAIN) for prompt in prompts))
    assert engine_of(model).scheduler.put_back > 0
    assert answers == [Model(path).generate(prompt, max_new_tokens=200, **PLAIN).token_ids for prompt in prompts]


def test_the_budget_limits_the_context(path):
    assert len(with_pages(path, 2).generate([1], **PLAIN).token_ids) == 63
    with pytest.raises(InputError, match="there is room for 64 tokens"):
        with_pages(path, 2, context=65)


def test_prompts_get_what_a_few_decode_steps_cost():
    pacer = Pacer()
    pacer.observe(0.010, decoding=1, guesses=0, prompt_tokens=0)
    pacer.observe(0.100, decoding=0, guesses=0, prompt_tokens=100)
    pacer.observe(0.013, decoding=1, guesses=3, prompt_tokens=0)
    assert pacer.pace(1)[:4] == pytest.approx((48, 48, 0.1, 0.01))
    for _ in range(20):  # deep into a prompt, tokens cost more
        pacer.observe(0.120, decoding=1, guesses=0, prompt_tokens=39)
    assert pacer.pace(1).prompt_tokens == 16
