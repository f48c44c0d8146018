"""On the native kernels a request's tokens depend on nothing but the request."""

import functools
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from checkpoints import some_ids
from qwen_runtime import Model
from qwen_runtime.cache.budget import Budget, Room
from qwen_runtime.engine.request import Request
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Pace
from qwen_runtime.runners.native.store import page_bytes, state_bytes
from scripted import assert_nothing_is_held, draft_from, engine_of, finish, spy_on_steps, start

PRECISIONS = {"fp32": ["fp32"], "int8": ["int8"], "int4": ["int4", "--no-calibration"]}
STEMS = [some_ids(300), some_ids(40) + some_ids(260, 1), some_ids(10, 2) * 30]  # two share a start, and one repeats
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.8, "top_k": 5}, {"temperature": 0.3, "repetition_penalty": 1.1}]


class Arrival(NamedTuple):
    prompt: list[int]
    sampling: dict
    new_tokens: int
    # Random weights seldom repeat themselves, so prompt lookup alone (None) would hardly ever draft.
    drafts: tuple[int, int] | None  # their length, and how often a guess is wrong
    steps_after: int
    cancels: int | None = None  # an earlier request, or itself


arrivals = st.builds(
    Arrival,
    prompt=st.builds(lambda stem, length: stem[:length], st.sampled_from(STEMS), st.integers(1, 300)),
    sampling=st.sampled_from(SAMPLINGS),
    new_tokens=st.integers(1, 80),
    drafts=st.none() | st.tuples(st.integers(0, 15), st.integers(1, 20)),
    steps_after=st.integers(0, 12),
    cancels=st.none() | st.integers(0, 30),
)
# Hypothesis draws other schedules whenever the source's constants change, so this one makes every event happen.
EVENTFUL = [
    Arrival(STEMS[0][:60], SAMPLINGS[0], 80, (3, 7), steps_after=4),
    Arrival(STEMS[0][:58], SAMPLINGS[1], 80, (5, 3), steps_after=4),
    Arrival(STEMS[2][:50], SAMPLINGS[2], 80, None, steps_after=6, cancels=1),
    *(Arrival(some_ids(30, seed), SAMPLINGS[0], 130, (2, 9), steps_after=0) for seed in range(3, 9)),
]


@pytest.mark.parametrize(
    ("family", "precision", "cache_type"),
    [
        ("qwen3", "int4", "fp16"),
        ("qwen2", "int4", "int8"),
        ("qwen3_moe", "fp32", "fp32"),
        ("qwen3_next", "int4", "fp16"),
    ],
)
def test_any_schedule_gives_the_logits_of_a_cold_solo_run(export_of, monkeypatch, family, precision, cache_type):
    path = export_of(family, "--precision", *PRECISIONS[precision])
    load = functools.partial(Model, path, kernels="native", cache_type=cache_type)
    page, solo = page_bytes(read_metadata(path), cache_type), load(threads=1)
    states = 12 if state_bytes(read_metadata(path)) else 0
    # A tiny model's states outweigh its pages, so no number of bytes alone would make both scarce.
    monkeypatch.setattr(Budget, "room", lambda budget, *_: Room(states, budget.given))
    seen, advance = {}, Request.advance

    def recording(request, row):
        seen.setdefault(request, []).append(row.logits().copy())
        return advance(request, row)

    monkeypatch.setattr(Request, "advance", recording)

    @settings(max_examples=25)
    @example(EVENTFUL, 12, 8, 2, 64)
    @given(
        st.lists(arrivals, min_size=4, max_size=12),
        st.integers(12, 24),
        st.integers(1, 8),
        st.integers(1, 3),
        st.integers(4, 256),
    )
    def check(schedule, pages, slots, threads, chunk):
        model, requests, answers = load(cache_bytes=pages * page, slots=slots, threads=threads), [], []
        engine, steps = engine_of(model), spy_on_steps(model)
        longest = engine.runner.pace(1).longest_draft
        engine.runner.pace = lambda decoding: Pace(chunk, chunk, draft_cost=0.1, longest_draft=longest)
        for seed, each in enumerate(schedule):
            options = each.sampling | {"max_new_tokens": each.new_tokens, "seed": seed, "ignore_eos": True}
            answers.append(solo.generate(each.prompt, speculate=False, **options).token_ids)
            requests.append(start(model, each.prompt, **options))
            if each.drafts:
                draft_from(model, requests[-1], answers[-1], *each.drafts)
            for _ in range(each.steps_after):
                engine.step()
            if each.cancels is not None:
                requests[each.cancels % len(requests)].cancel()
        finish(model, *requests)
        assert_nothing_is_held(model)

        for request, answer in zip(requests, answers, strict=True):
            assert request.finish_reason in ("length", "cancelled")
            assert request.generated == answer[: len(request.generated) if request.finish_reason != "length" else None]
            if request.generated:
                cold = solo.logits(request.tokens[:-1])[request.prompt_tokens - 1 :]
                assert all((row == cold[index, : len(row)]).all() for index, row in enumerate(seen[request]))
        if schedule == EVENTFUL:
            assert engine.scheduler.put_back
            assert any(step.rows > 1 and step.spans > 1 for step in steps)
            assert any(request.cached_tokens for request in requests)
            assert any(request.finish_reason == "cancelled" and request.generated for request in requests)

    check()
