"""Block grids, and rounding to the nearest point on them."""

import torch
from torch import Tensor

from qwen_export.weights import Quantized, row_chunks

_BLOCKS = (128, 64, 32, 16)


def block_size(columns: int) -> int | None:
    """The largest block, and so the fastest, that divides a row. Arm's and CUDA's kernels want no remainder."""
    return next((block for block in _BLOCKS if columns % block == 0), None)


def fit_grid(blocks: Tensor, bits: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """A scale and an integer zero point that span each block, [..., block]."""
    top = 2**bits - 1
    low, high = blocks.amin(-1).clamp(max=0), blocks.amax(-1).clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-7).to(scale_type).float()
    return scales, (-low / scales).round().clamp(0, top)


def to_codes(values: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)


def round_to_nearest(matrix: Tensor, bits: int, scale_type: torch.dtype = torch.float32) -> Tensor | Quantized:
    """The matrix quantized, or as it is if no block divides its rows."""
    block = block_size(matrix.shape[1])
    if block is None:
        return matrix
    result = Quantized.empty(matrix, block, bits)
    for rows in row_chunks(matrix):
        blocks = matrix[rows].float().reshape(-1, matrix.shape[1] // block, block)
        scales, zeros = fit_grid(blocks, bits, scale_type)
        result.scales[rows], result.zeros[rows] = scales, zeros
        result.codes[rows] = to_codes(blocks, scales.unsqueeze(-1), zeros.unsqueeze(-1), bits)
    return result
