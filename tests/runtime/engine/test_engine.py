"""Conversations, batching and threads all equal a cold, solo run. The native kernels have tests of their own."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checkpoints import some_ids
from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.stock.runner import SHARED_PREFILL_CHUNK
from qwen_runtime.runners.stock.store import cache_bytes
from scripted import finish, spy_on_steps, start

QUESTION = {"role": "user", "content": "Tell me a story about the sea."}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos": True}
on_stock = functools.partial(Model, kernels="stock")


@pytest.fixture
def model(tiny):
    return on_stock(tiny)


@pytest.mark.parametrize("ending", ["stop", "length", "cancel", "think dropped"])
def test_a_second_turn_reuses_the_cache_and_equals_a_cold_run(tiny, model, ending):
    if ending == "cancel":
        stream = model.stream([QUESTION], ignore_eos=True)
        answer = next(stream) + next(stream)
        stream.close()
    elif ending == "stop":
        stop_id = on_stock(tiny).generate([QUESTION], max_new_tokens=6).token_ids[-1]
        model._loaded.metadata.stop_ids.append(stop_id)
        answer = model.generate([QUESTION]).text
    else:
        answer = model.generate([QUESTION], max_new_tokens=9, think=False if ending == "think dropped" else None).text
    messages = [QUESTION, {"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
    warm, cold = (each.generate(messages, max_new_tokens=20, seed=1, **SAMPLED) for each in (model, on_stock(tiny)))
    assert warm.token_ids == cold.token_ids
    assert warm.cached_tokens > len(QUESTION["content"]) > cold.cached_tokens == 0


def test_reuse_survives_the_cache_growing(tiny, model):
    history = some_ids(200)
    history += model.generate(history, max_new_tokens=10, ignore_eos=True).token_ids
    warm, cold = (
        each.generate([*history, 5, 6], max_new_tokens=600, seed=0, **SAMPLED) for each in (model, on_stock(tiny))
    )
    assert (warm.cached_tokens, warm.token_ids) == (208, cold.token_ids)


@pytest.mark.parametrize("flags", [(), ("--graph", "portable")])
def test_requests_that_join_and_leave_equal_their_solo_runs(export_of, flags):
    path, random = export_of("qwen3", *flags), np.random.default_rng(0)
    jobs = [
        (
            some_ids(length, seed),
            {"max_new_tokens": int(random.integers(1, 40)), "seed": seed} | (SAMPLED if seed % 3 else {}),
        )
        for seed, length in enumerate([3, 9, 1, 200, 17, 2, 300, 40, 5, 70, 9, 1])
    ]
    solo, model, requests = on_stock(path, slots=1), on_stock(path, slots=5), []
    steps = spy_on_steps(model)
    for prompt, options in jobs:
        requests.append(start(model, prompt, **options))
        for _ in range(random.integers(3)):
            model._loaded.engine.step()
    assert finish(model, *requests) == [solo.generate(prompt, **options).token_ids for prompt, options in jobs]
    assert max(step.spans for step in steps) == 5


def test_an_idle_conversation_inside_a_batch_keeps_its_cache(tiny):
    model, history = on_stock(tiny, context=64), some_ids(62, 1)
    requests = [start(model, ids, max_new_tokens=40, ignore_eos=True) for ids in (some_ids(4), history, some_ids(5, 2))]
    finish(model, *requests)
    warm, cold = (each.generate([*history, 7], max_new_tokens=1) for each in (model, on_stock(tiny)))
    assert (warm.cached_tokens, warm.token_ids) == (60, cold.token_ids)


def test_a_long_prefill_does_not_freeze_the_others(model):
    talker = start(model, [1], max_new_tokens=500, ignore_eos=True)
    model._loaded.engine.step()
    finish(model, start(model, some_ids(1000), max_new_tokens=1))
    assert len(talker.generated) > 1000 // SHARED_PREFILL_CHUNK


def test_one_model_between_threads(tiny, model):
    def work(each, seed):
        ids = some_ids(5 + seed, seed)
        return each.generate(ids, max_new_tokens=30, seed=seed, **SAMPLED).token_ids, each.logits(ids).argmax(
            -1
        ).tolist()

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(work, [model] * 36, range(36)))
    solo = on_stock(tiny)
    assert together == [work(solo, seed) for seed in range(36)]


def test_two_open_streams_in_one_thread_with_one_slot(tiny):
    model = on_stock(tiny, slots=1)
    first, second = (model.stream(prompt, max_new_tokens=20) for prompt in "ab")
    texts = [next(first), "".join(second), "".join(first)]
    assert [texts[0] + texts[2], texts[1]] == [model.generate(prompt, max_new_tokens=20).text for prompt in "ab"]


def test_a_failing_request_harms_no_other(tiny, model):
    good, bad = (start(model, some_ids(4, seed), max_new_tokens=20, ignore_eos=True) for seed in (0, 1))
    model._loaded.engine.run_until(lambda: len(bad.generated) > 2)
    for buffer in model._loaded.engine.runner.store._buffers:
        buffer.numpy()[1] = 0x7FC00000  # NaN
    assert (
        finish(model, good, bad)[0]
        == on_stock(tiny).generate(some_ids(4), max_new_tokens=20, ignore_eos=True).token_ids
    )
    assert isinstance(bad.error, QwenOnnxError)
    again = [start(model, some_ids(4, 2), max_new_tokens=20) for _ in range(2)]
    assert finish(model, *again) == [on_stock(tiny).generate(some_ids(4, 2), max_new_tokens=20).token_ids] * 2


def test_with_no_memory_for_more_slots_requests_wait(tiny):
    model = on_stock(tiny, context=64, cache_bytes=cache_bytes(read_metadata(tiny), 2, 64))
    steps, requests = (
        spy_on_steps(model),
        [start(model, [seed], max_new_tokens=9, ignore_eos=True) for seed in range(5)],
    )
    assert [len(tokens) for tokens in finish(model, *requests)] == [9] * 5
    assert max(step.spans for step in steps) == 2


def test_a_cancel_in_the_middle_of_a_step_keeps_the_cache(model):
    session, prompt = model._loaded.engine.runner.session, some_ids(32)
    request, forward = start(model, prompt, ignore_eos=True), session.forward
    model._loaded.engine.step()
    session.forward = lambda *arguments: (request.cancel(), forward(*arguments))[1]
    model._loaded.engine.step()
    assert model.generate([*prompt, 1, 2], max_new_tokens=1).cached_tokens == 32


def test_a_conversation_finds_its_slot_after_a_long_answer_is_dropped(tiny):
    model, history = on_stock(tiny, context=256), some_ids(40)
    model._loaded.engine.preallocate()
    model.generate(history, max_new_tokens=150, ignore_eos=True)
    assert model.generate([*history, 1, 2], max_new_tokens=1).cached_tokens == 40
    model.generate(history[:5] + some_ids(30, 1), max_new_tokens=1)
    assert model.generate([*history, 1, 2, 3], max_new_tokens=1).cached_tokens == 40
