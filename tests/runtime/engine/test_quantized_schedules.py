"""Stock int8 and int4 kernels round differently with the schedule. This is by how much."""

import numpy as np
import pytest

from checkpoints import TOKENIZER_SIZE, some_ids
from qwen_runtime import Model
from qwen_runtime.engine.request import Request
from scripted import finish, spy_on_steps, start

BOUND = 0.05  # relative error of the logits at any position, against a cold, solo run of the same tokens
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(params=[("int8",), ("int4", "--no-calibration")], ids=" ".join)
def path(request, export_of):
    return export_of("qwen3", "--precision", *request.param)


@pytest.fixture
def assert_like_solo(path, monkeypatch):
    seen, advance = {}, Request.advance

    def recording(request, row):
        seen.setdefault(request, []).append(row.logits()[:TOKENIZER_SIZE].copy())
        return advance(request, row)

    def check(request):
        solo = Model(path, kernels="stock").logits(request.tokens[:-1])[request.prompt_tokens - 1 :, :TOKENIZER_SIZE]
        assert (np.linalg.norm(np.array(seen[request]) - solo, axis=1) < BOUND * np.linalg.norm(solo, axis=1)).all()

    monkeypatch.setattr(Request, "advance", recording)
    return check


def test_batching(path, assert_like_solo):
    model = Model(path, kernels="stock")
    steps = spy_on_steps(model)
    requests = [start(model, some_ids(3 + 17 * n, n), max_new_tokens=20 + n, **GREEDY) for n in range(6)]
    finish(model, *requests)
    assert max(step.spans for step in steps) == 6
    for request in requests:
        assert_like_solo(request)


def test_speculation(path, assert_like_solo):
    model = Model(path, kernels="stock")
    steps, request = spy_on_steps(model), start(model, some_ids(12) * 3, max_new_tokens=300, **GREEDY)
    finish(model, request)
    assert len(steps) < 290  # so drafts were accepted
    assert_like_solo(request)


def test_reuse(path, assert_like_solo):
    model, history = Model(path, kernels="stock"), some_ids(41)
    history += model.generate(history, max_new_tokens=14, **GREEDY).token_ids
    request = start(model, [*history, 5, 6, 7], max_new_tokens=20, **GREEDY)
    finish(model, request)
    assert request.cached_tokens >= 52
    assert_like_solo(request)
