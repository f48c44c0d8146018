"""Watch a model's steps, or put words in its mouth, underneath the real engine."""

from typing import NamedTuple

import numpy as np

from checkpoints import TURN_END, byte_tokenizer
from qwen_runtime.engine.loop import Engine


class Step(NamedTuple):
    spans: int
    new: int  # tokens, over all spans
    rows: int  # the most that a span wanted: over 1, it checked a draft


def engine_of(model):
    return model if isinstance(model, Engine) else model._loaded.engine


def start(model, prompt, **options):
    request = model._loaded.request(prompt, options)
    engine_of(model).submit(request)
    return request


def finish(model, *requests):
    engine_of(model).run_until(lambda: all(request.finish_reason for request in requests))
    return [request.generated for request in requests]


def spy_on_steps(model):
    backend, steps = engine_of(model).backend, []
    forward = backend.forward

    def spy(spans):
        steps.append(Step(len(spans), sum(len(span.tokens) for span in spans), max(span.rows for span in spans)))
        return forward(spans)

    backend.forward = spy
    return steps


def script(model, parts):
    """Every answer is these texts and ids, then the end of the turn."""
    engine = engine_of(model)
    tokenizer = byte_tokenizer() if model is engine else model._loaded.encoder.tokenizer
    answer = [token for part in parts for token in (tokenizer.encode(part).ids if isinstance(part, str) else [part])]

    def logits_for(span):
        [request] = [job.request for job in engine.scheduler._jobs if job.sequence is span.sequence]
        logits = np.zeros((span.rows, engine.backend.metadata.vocab_size), np.float32)
        for row in range(span.rows):
            position = span.start + len(span.tokens) - span.rows + row + 1 - request.prompt_tokens
            logits[row, answer[position] if 0 <= position < len(answer) else TURN_END] = 50
        return logits

    engine.backend.forward = lambda spans: [logits_for(span) for span in spans]
    engine.backend.shortlist = lambda sequence, row: None


def draft_from(request, answer, length, wrong_every):
    """The request drafts from the answer that it is going to give, with a mistake at regular places."""

    def draft(cost):
        done = len(request.generated)
        places = range(done, min(done + length, len(answer) - 1))
        return [(answer[at] + 1) % 256 if (at + 1) % wrong_every == 0 else answer[at] for at in places]

    request.draft = draft
