"""Calibration text: the user's, or sampled from the model itself."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qwen_export.progress import progress
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import Continuations, start_of_user_turn, tokenize_file
from qwen_runtime.format.contract import Metadata

SEQUENCES, LENGTH = 32, 256  # of a batch
BATCHES = 4  # unless calibration is to be quick
_CHAT_SHARE = 4  # one sequence in this many is a conversation
_SURPRISES = 0.06  # the share of tokens that are swapped for any other


def from_file(path: Path, metadata: Metadata, batches: int) -> Tensor:
    """[sequences, length] ids: windows spread evenly over the text, in an order that spreads any first few too."""
    ids, length = tokenize_file(path, metadata), min(LENGTH, metadata.max_positions)
    sequences = batches * SEQUENCES
    if len(ids) < length:
        raise InputError(f"{path}: has {len(ids)} tokens; calibration needs {length} and uses {sequences * length}")
    starts = np.linspace(0, len(ids) - length, min(sequences, len(ids) // length), dtype=int)
    return torch.tensor([ids[start : start + length] for start in np.random.default_rng(0).permutation(starts)])


def from_model(path: Path, metadata: Metadata, batches: range, label: str = "sampling calibration text") -> Tensor:
    """[sequences, length] ids that the export at `path` writes from next to no prompt. Each batch has its own text."""
    length, sequences = min(LENGTH, metadata.max_positions), []
    steps = progress(range(len(batches) * length), label, len(batches) * length)
    for batch in batches:
        continuations = Continuations(path, _prompts(metadata, length, batch), length, batch * SEQUENCES)
        for tokens, _ in zip(range(0, SEQUENCES * length, SEQUENCES), steps, strict=False):
            continuations.run_to(tokens)
        sequences += continuations.sequences()
        del continuations  # with its cache, before the next is made
    next(steps, None)  # which ends the bar
    return torch.tensor(sequences)


def with_surprises(ids: Tensor, metadata: Metadata) -> Tensor:
    """A model's own text is tamer than what it will be given, which has rare words and unforeseen turns."""
    random, size = torch.Generator().manual_seed(0), metadata.sampled_ids or metadata.vocab_size
    swapped = torch.rand(ids.shape, generator=random) < _SURPRISES
    swapped[:, 0] = False
    # Special and unused tokens lie at one end of a vocabulary or the other.
    return torch.randint(size // 100, size - size // 20, ids.shape, generator=random).where(swapped, ids)


def _prompts(metadata: Metadata, length: int, seed: int) -> list[list[int]]:
    user_turn = start_of_user_turn(metadata)[: length // 2]
    # Low ids are the common tokens of a byte-pair vocabulary; each starts a document of its own kind.
    size = metadata.sampled_ids or metadata.vocab_size
    openers = np.random.default_rng(seed).integers(size // 100, size // 20 + 1, SEQUENCES).tolist()
    return [
        user_turn if user_turn and index % _CHAT_SHARE == 0 else [*metadata.bos_ids, opener]
        for index, opener in enumerate(openers)
    ]
