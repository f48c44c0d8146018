"""Watch a model's steps, or put words in its mouth, underneath the real engine."""

from typing import NamedTuple

import numpy as np

from checkpoints import TURN_END, byte_tokenizer
from qwen_runtime.engine.loop import Engine


class Step(NamedTuple):
    slot: int
    rows: int
    new: int
    keep: int


def engine_of(model):
    return model if isinstance(model, Engine) else model._loaded.engine


def spy_on_steps(model):
    session, steps = engine_of(model).session, []
    forward = session.forward

    def spy(first_slot, tokens, cached, keep=1):
        steps.append(Step(first_slot, len(tokens), len(tokens[0]), keep))
        return forward(first_slot, tokens, cached, keep)

    session.forward = spy
    return steps


def script(model, parts):
    """Every answer is these texts and ids, then the end of the turn."""
    engine, tokenizer = engine_of(model), byte_tokenizer()
    answer = [token for part in parts for token in (tokenizer.encode(part).ids if isinstance(part, str) else [part])]

    def forward(first_slot, tokens, cached, keep=1):
        logits = np.zeros((len(tokens), keep, engine.session.metadata.vocab_size), np.float32)
        for row, slot in enumerate(engine.scheduler.slots[first_slot : first_slot + len(tokens)]):
            for column in range(keep if slot.request else 0):
                position = cached[row] + len(tokens[row]) - keep + column + 1 - slot.request.prompt_tokens
                logits[row, column, answer[position] if 0 <= position < len(answer) else TURN_END] = 50
        return logits

    engine.session.forward = forward
