"""Block grids, and rounding to the nearest point on them."""

import torch
from torch import Tensor

from qwen_export.weights import Quantized, block_size, row_chunks

_SHRINKS = (1.0, 0.95, 0.91, 0.87, 0.83, 0.78)
_CACHED_ELEMENTS = 2**17


def fit_grid(low: Tensor, high: Tensor, bits: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """A scale and an integer zero point that span each range."""
    top = 2**bits - 1
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-7).to(scale_type).float()
    return scales, (-low / scales).round().clamp(0, top)


def search_grid(blocks: Tensor, importance: Tensor, bits: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """For each block of [rows, blocks, block], the grid of least weighted error: clipping buys a finer step."""
    best_scales, best_zeros = torch.empty(blocks.shape[:2]), torch.empty(blocks.shape[:2])
    step = max(1, _CACHED_ELEMENTS // blocks[0].numel())
    for start in range(0, len(blocks), step):
        part = blocks[start : start + step]
        shrink = torch.tensor(_SHRINKS).reshape(-1, 1, 1, 1)
        scales, zeros = fit_grid(part.amin(-1, True) * shrink, part.amax(-1, True) * shrink, bits, scale_type)
        errors = (
            to_codes(part, scales, zeros, bits)
            .sub_(zeros)
            .mul_(scales)
            .sub_(part)
            .mul_(importance)
            .norm(dim=-1, keepdim=True)
        )
        best = errors.argmin(0, keepdim=True)
        best_scales[start : start + step] = scales.gather(0, best)[0, ..., 0]
        best_zeros[start : start + step] = zeros.gather(0, best)[0, ..., 0]
    return best_scales, best_zeros


def to_codes(values: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)


def round_to_nearest(matrix: Tensor, bits: int, scale_type: torch.dtype = torch.float32) -> Tensor | Quantized:
    """The matrix quantized, or as it is if no block divides its rows."""
    block = block_size(matrix.shape[1])
    if block is None:
        return matrix
    result = Quantized.empty(matrix, bits)
    for rows in row_chunks(matrix):
        blocks = matrix[rows].float().reshape(-1, matrix.shape[1] // block, block)
        scales, zeros = fit_grid(blocks.amin(-1), blocks.amax(-1), bits, scale_type)
        result.scales[rows], result.zeros[rows] = scales, zeros
        result.codes[rows] = to_codes(blocks, scales.unsqueeze(-1), zeros.unsqueeze(-1), bits)
    return result
