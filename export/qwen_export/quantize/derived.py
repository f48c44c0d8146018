"""A coarse table's codes as changes to the fine table's, rounded. runtime/native/core/derived_codes.h has the form."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qwen_export.model.weights import Quantized, row_chunks

_SHIFT, _LARGEST_RATIO, _LONGEST_GAP = 16, 16, 127
_BRIDGE = bytes([2 * _LONGEST_GAP, 1])  # moves on as far as a byte can, raises that code, and lowers it again


def derive(coarse: Quantized, used_bits: int, fine: Quantized) -> tuple[Tensor, Tensor]:
    """The changes, and where each row's end. Codes of 5 or 6 bits have been widened."""
    changes, ends = bytearray(), []
    for rows in row_chunks(coarse):
        for differences in _differences(coarse[rows], used_bits, fine[rows]).numpy():
            changes += _changes(differences)
            ends.append(len(changes))
    return torch.from_numpy(np.frombuffer(changes, np.uint8)), torch.tensor(ends, dtype=torch.int32)


def _differences(coarse: Quantized, used_bits: int, fine: Quantized) -> Tensor:
    ratios = fine.scales / coarse.scales
    factors = (ratios.where(ratios.abs() <= _LARGEST_RATIO, 0) * 2**_SHIFT).round().int().unsqueeze(-1)
    steps = ((fine.codes.int() - fine.zeros.unsqueeze(-1)) * factors + 2 ** (_SHIFT - 1)) >> _SHIFT
    lowest = 2 ** (coarse.bits - 1) - 2 ** (used_bits - 1)
    rounded: Tensor = (steps + coarse.zeros.unsqueeze(-1)).clamp(lowest, lowest + 2**used_bits - 1)
    return (coarse.codes - rounded).flatten(1)


def _changes(differences: NDArray[np.int32]) -> bytearray:
    """Of one row. Each byte moves on by half of its value. If it is odd it lowers that code, and if even raises it."""
    changes, position, columns = bytearray(), 0, np.flatnonzero(differences)
    for column, difference in zip(columns.tolist(), differences[columns].tolist(), strict=True):
        bridges, gap = divmod(column - position, _LONGEST_GAP)
        direction, position = 1 if difference < 0 else 0, column
        changes += _BRIDGE * bridges
        changes.append(2 * gap + direction)
        changes.extend([direction] * (abs(difference) - 1))
    return changes
