"""Whose turn it is, and what stays in the cache."""

import pytest

from checkpoints import some_ids
from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.cache.base import chain
from qwen_runtime.engine.readings import Embedding
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Pace
from qwen_runtime.runners.native.store import page_bytes
from scripted import engine_of, finish, spy_on_steps, start

PLAIN = {"temperature": 0, "ignore_eos": True, "speculate": False}


@pytest.fixture
def path(export_of):
    return export_of("qwen3", "--precision", "int8")


def test_a_short_prompt_does_not_wait_for_the_whole_of_a_long_one(path):
    model = Model(path)
    engine_of(model).runner.pace = lambda decoding: Pace(1, 32, 0)
    long, short = (start(model, some_ids(length, length), max_new_tokens=1) for length in (1000, 60))
    finish(model, short)
    assert long.computed_tokens == 64


def test_a_request_that_is_put_back_resumes_before_those_that_came_after_it(path):
    model = Model(path, kernels="native", slots=2, cache_bytes=5 * page_bytes(read_metadata(path), "fp16"))
    engine = engine_of(model)
    _, second, third = (start(model, some_ids(20, seed), max_new_tokens=100, **PLAIN) for seed in range(3))
    engine.run_until(lambda: engine.scheduler.put_back)
    assert list(engine.scheduler.waiting) == [second, third]


def test_what_a_failed_request_computed_is_not_offered_to_others(path, kernels):
    model, prompt = Model(path, kernels=kernels), some_ids(100)
    request = start(model, prompt, **PLAIN)
    engine_of(model).step()
    request.fail(QwenOnnxError("its keys may be wrong"))
    engine_of(model).sweep()
    assert model.generate(prompt, max_new_tokens=1).cached_tokens == 0
    assert model.generate(prompt, max_new_tokens=1).cached_tokens >= 96


def test_the_same_tokens_under_another_salt_share_nothing(path, kernels):
    model, prompt = Model(path, kernels=kernels), some_ids(100)
    model.generate(prompt, max_new_tokens=1)
    engine_of(model).runner.cache._root = chain(b"another file", [])
    assert model.generate(prompt, max_new_tokens=1).cached_tokens == 0


def test_a_constraint_is_not_settled_by_the_unmasked_shortlist(path):
    model = Model(path, kernels="native")
    assert model.generate("hi", regex="(xy){4}", temperature=0).text == "xy" * 4


def test_a_step_looks_at_few_of_a_long_queue(path):
    class Counted(Embedding):
        looks = 0

        def __getattribute__(self, name):
            Counted.looks += name == "finish_reason"
            return super().__getattribute__(name)

    works = [Counted(some_ids(3, seed), "last", 4) for seed in range(800)]
    engine_of(Model(path)).finish(works)
    assert Counted.looks < 30 * len(works)


def test_an_embedder_keeps_its_instruction_and_no_document(export_of):
    model = Model(export_of("qwen3", "--precision", "int8", "--task", "embed"), kernels="native")
    pool = engine_of(model).runner.cache.pool
    model.embed([f"Document {number}: " + "words " * 20 for number in range(30)])
    assert not pool._idle
    model.embed([f"query {number}" for number in range(30)], instruction="Find the passage that answers this")
    assert len(pool._idle) == 2
    steps = spy_on_steps(model)
    model.embed(["another"], instruction="Find the passage that answers this")
    assert sum(step.new for step in steps) <= len("another") + 1
