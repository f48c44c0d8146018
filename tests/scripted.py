"""Watch a model's steps, or put words in its mouth, underneath the real engine."""

from typing import NamedTuple

import numpy as np

from checkpoints import TURN_END, byte_tokenizer
from qwen_runtime.engine.engine import Engine
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.runners.base import Output, Shortlist, Want, rows_of


class Step(NamedTuple):
    spans: int
    new: int  # tokens, over all spans
    rows: int  # the most that a span wanted: over 1, it checked a draft


def engine_of(model):
    return model if isinstance(model, Engine) else model._loaded.engine


def start(model, prompt, **options):
    request = make_request(model._loaded, prompt, options)
    engine_of(model).submit(request)
    return request


def finish(model, *requests):
    engine_of(model).run_until(lambda: all(request.finish_reason for request in requests))
    return [request.generated for request in requests]


def spy_on_steps(model):
    runner, steps = engine_of(model).runner, []
    forward = runner.forward

    def spy(spans):
        steps.append(Step(len(spans), sum(len(span.tokens) for span in spans), max(span.rows for span in spans)))
        return forward(spans)

    runner.forward = spy
    return steps


def script(model, parts):
    """Every answer is these texts and ids, then the end of the turn. Shortlists come as from the real kernels."""
    engine = engine_of(model)
    tokenizer = byte_tokenizer() if model is engine else model._loaded.encoder.tokenizer
    answer = [token for part in parts for token in (tokenizer.encode(part).ids if isinstance(part, str) else [part])]

    def output_for(span):
        [request] = [
            each.work for each in engine.scheduler.running if each.claim.pages[-1].number == span.place.pages[-1]
        ]
        logits = np.zeros((span.rows, engine.runner.metadata.vocab_size), np.float32)
        for row in range(span.rows):
            position = span.place.start + len(span.tokens) - span.rows + row + 1 - request.prompt_tokens
            logits[row, answer[position] if 0 <= position < len(answer) else TURN_END] = 50
        lists = span.wants is Want.SHORTLIST and engine.runner.kernels == "native"
        shortlists = [Shortlist([int(row.argmax())], [50.0], 0.0) for row in logits]
        return Output(rows_of(logits, shortlists if lists else None))

    engine.runner.forward = lambda spans: [output_for(span) for span in spans]


def draft_from(model, request, answer, length, wrong_every):
    """The request drafts from the answer that it is going to give, with a mistake at regular places."""
    proposer = engine_of(model)._loop._proposer
    others = proposer.propose

    def propose(works, cost):
        done = len(request.generated)
        places = range(done, min(done + length, len(answer) - 1))
        own = [(answer[at] + 1) % 256 if (at + 1) % wrong_every == 0 else answer[at] for at in places]
        return [own if work is request else draft for work, draft in zip(works, others(works, cost), strict=True)]

    proposer.propose = propose


def assert_nothing_is_held(model):
    engine = engine_of(model)
    engine.sweep()
    cache, pool = engine.runner.cache, engine.runner.cache.pool
    if engine.runner.kernels == "native":
        assert pool.available == engine.runner.store.page_count
        assert sorted([*pool._free, *(page.number for page in pool._idle)]) == list(range(pool._touched))
    else:
        assert not any(slot.users for slot in pool._slots)
    assert not (cache._snapshots and cache._snapshots._live)
    assert not engine._loop._proposer._drafters
