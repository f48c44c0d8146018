"""Calibration text: the user's, or sampled from the model itself."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qwen_export.progress import progress
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import Continuations, start_of_user_turn, tokenize_file
from qwen_runtime.format.contract import Metadata

SEQUENCES, LENGTH = 32, 256
_CHAT_SHARE = 4  # one sequence in this many is a conversation


def from_file(path: Path, metadata: Metadata) -> Tensor:
    """[sequences, length] ids: windows spread evenly over the text."""
    ids, length = tokenize_file(path, metadata), min(LENGTH, metadata.max_positions)
    if len(ids) < length:
        raise InputError(f"{path}: has {len(ids)} tokens; calibration needs {length} and uses {SEQUENCES * length}")
    starts = np.linspace(0, len(ids) - length, min(SEQUENCES, len(ids) // length), dtype=int)
    return torch.tensor([ids[start : start + length] for start in starts])


def from_model(path: Path, metadata: Metadata, seed: int = 0) -> Tensor:
    """[sequences, length] ids that the export at `path` writes from next to no prompt."""
    length = min(LENGTH, metadata.max_positions)
    user_turn = start_of_user_turn(metadata)[: length // 2]
    # Low ids are the common tokens of a byte-pair vocabulary; each starts a document of its own kind.
    size = metadata.sampled_ids or metadata.vocab_size
    openers = np.random.default_rng(seed).integers(size // 100, size // 20 + 1, SEQUENCES).tolist()
    prompts = [
        user_turn if user_turn and index % _CHAT_SHARE == 0 else [*metadata.bos_ids, opener]
        for index, opener in enumerate(openers)
    ]
    continuations = Continuations(path, prompts, length, seed * SEQUENCES)
    for tokens in progress(
        range(SEQUENCES * length),
        "sampling text to check on" if seed else "sampling calibration text",
        SEQUENCES * length,
    ):
        continuations.run_to(tokens)
    return torch.tensor(continuations.sequences())
