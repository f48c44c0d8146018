"""Conversations, their ids and the first greedy tokens: with these in the file, any host can check itself."""

from typing import Any

import numpy as np

from qwen_export.verify.probe import feed
from qwen_runtime.for_export import chat_prompt
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.base import Runner

_CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Repeat: 1, 2"},
        {"role": "assistant", "content": "1, 2"},
        {"role": "user", "content": "Repeat: café 北京 🙂"},
    ],
]
_TOKENS = 4


def make_vectors(runner: Runner, metadata: Metadata) -> list[dict[str, Any]]:
    """Tokens are listed only for as long as the best leads by more than any host's rounding."""
    least_lead, vectors = 0.01 if metadata.precision == "fp32" else 1.0, []
    for messages in _CONVERSATIONS:
        text, ids = chat_prompt(metadata, messages) or ("", [])
        if not ids or not (claim := runner.cache.open(ids, len(ids) + _TOKENS)):
            continue
        tokens: list[int] = []
        while len(tokens) < _TOKENS and not {*tokens[-1:]} & {*metadata.stop_ids, *metadata.turn_end_ids}:
            logits = feed(runner, {claim: tokens[-1:] or ids})[0][-1, : metadata.sampled_ids]
            if np.diff(np.partition(logits, -2)[-2:])[0] < least_lead:
                break
            tokens.append(int(logits.argmax()))
        runner.cache.close(claim)
        vectors.append({"messages": messages, "text": text, "ids": ids, "greedy": tokens})
    return vectors
