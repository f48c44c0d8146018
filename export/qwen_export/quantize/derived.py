"""A coarse table's codes as changes to the fine table's, rounded. runtime/native/core/derived_codes.h has the form."""

import torch
from torch import Tensor

from qwen_export.model.weights import Quantized, row_chunks

_SHIFT, _LARGEST_RATIO, _LONGEST_GAP = 16, 16, 127


def derive(coarse: Quantized, used_bits: int, fine: Quantized) -> tuple[Tensor, Tensor]:
    """The changes, and where each row's end. Codes of 5 or 6 bits have been widened."""
    chunks = [_changes(_differences(coarse[rows], used_bits, fine[rows])) for rows in row_chunks(coarse)]
    return torch.cat([changes for changes, _ in chunks]), torch.cat([counts for _, counts in chunks]).cumsum(0).int()


def _differences(coarse: Quantized, used_bits: int, fine: Quantized) -> Tensor:
    ratios = fine.scales / coarse.scales
    factors = (ratios.where(ratios.abs() <= _LARGEST_RATIO, 0) * 2**_SHIFT).round().int().unsqueeze(-1)
    steps = ((fine.codes.int() - fine.zeros.unsqueeze(-1)) * factors + 2 ** (_SHIFT - 1)) >> _SHIFT
    lowest = 2 ** (coarse.bits - 1) - 2 ** (used_bits - 1)
    rounded: Tensor = (steps + coarse.zeros.unsqueeze(-1)).clamp(lowest, lowest + 2**used_bits - 1)
    return (coarse.codes - rounded).flatten(1)


def _changes(differences: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes, and how many each row has. A gap that is too long is bridged by raising a code and lowering it."""
    rows, columns = differences.nonzero().unbind(1)
    sizes = differences[rows, columns]
    is_first = rows.diff(prepend=torch.tensor([-1])) != 0
    gaps = columns.where(is_first, columns.diff(prepend=torch.tensor([0])))
    bridges = 2 * (gaps // _LONGEST_GAP)
    counts = bridges + sizes.abs()
    owner = torch.repeat_interleave(counts)
    step = torch.arange(len(owner)) - (counts.cumsum(0) - counts + bridges)[owner]  # below 0 on a bridge
    own = 2 * (gaps % _LONGEST_GAP)[owner] * (step == 0) + (sizes < 0)[owner]
    changes = own.where(step >= 0, torch.where(step % 2 == 0, 2 * _LONGEST_GAP, 1))
    return changes.to(torch.uint8), torch.bincount(rows[owner], minlength=len(differences))
