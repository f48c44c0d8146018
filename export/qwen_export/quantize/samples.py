"""Calibration text: the user's, or sampled from the model itself."""

from datetime import datetime
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qwen_export.progress import progress
from qwen_export.read.texts import tokenize_file
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.text import chat

SEQUENCES, LENGTH = 32, 256
_SLOTS = 16
_CHAT_SHARE = 4  # one sequence in this many is a conversation
_ANY_FIXED_DAY = datetime(2025, 1, 1)  # some templates print the date, which must not change the weights
_PLACEHOLDER = "\ue000"


def from_file(path: Path, metadata: Metadata) -> Tensor:
    """[sequences, length] ids: windows spread evenly over the text."""
    ids, length = tokenize_file(path, metadata), min(LENGTH, metadata.max_positions)
    if len(ids) < length:
        raise InputError(f"{path}: has {len(ids)} tokens; calibration needs {length} and uses {SEQUENCES * length}")
    starts = np.linspace(0, len(ids) - length, min(SEQUENCES, len(ids) // length), dtype=int)
    return torch.tensor([ids[start : start + length] for start in starts])


def from_model(path: Path) -> Tensor:
    """[sequences, length] ids that the export at `path` writes from next to no prompt, at temperature 1."""
    model = LoadedModel(path, device="cpu", slots=_SLOTS)
    length = min(LENGTH, model.context)
    user_turn = _start_of_user_turn(model)[: length // 2]
    # Low ids are the common tokens of a byte-pair vocabulary; each starts a document of its own kind.
    size = model.metadata.sampled_ids or model.metadata.vocab_size
    openers = np.random.default_rng(0).integers(size // 100, size // 20 + 1, SEQUENCES).tolist()
    unfiltered = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
    requests = []
    for seed, opener in enumerate(openers):
        prompt = user_turn if user_turn and seed % _CHAT_SHARE == 0 else [*model.metadata.bos_ids, opener]
        requests.append(model.request(prompt, unfiltered | {"seed": seed, "max_new_tokens": length - len(prompt)}))
        model.engine.submit(requests[-1])
    for done in progress(range(1, SEQUENCES * length + 1), "sampling calibration text", SEQUENCES * length):
        model.engine.run_until(lambda: sum(length if r.finish_reason else len(r.pieces) for r in requests) >= done)  # noqa: B023
    for request in requests:
        if request.error is not None:
            raise request.error
    return torch.tensor([request.tokens for request in requests])


def _start_of_user_turn(model: LoadedModel) -> list[int]:
    """After these ids, a chat model writes a user's question, and then its own answer."""
    tokenizer = model.encoder.tokenizer
    if tokenizer is None or not model.metadata.chat_template:
        return []
    text = chat.render(model.metadata, [{"role": "user", "content": _PLACEHOLDER}], now=_ANY_FIXED_DAY)
    ids: list[int] = tokenizer.encode(text.partition(_PLACEHOLDER)[0]).ids
    return ids
