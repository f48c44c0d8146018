"""Block grids, and rounding to the nearest point on them."""

import torch
from torch import Tensor

from qwen_export.model.weights import Quantized, block_size, row_chunks

_STRETCHES = torch.tensor((1.06, 1.0, 0.95, 0.9, 0.85, 0.79))
_CACHED_ELEMENTS = 2**17


def fit_grid(low: Tensor, high: Tensor, bits: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """A scale and an integer zero point that span each range."""
    top = 2**bits - 1
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-7).to(scale_type).float()
    return scales, (-low / scales).round().clamp(0, top)


def centred_scales(blocks: Tensor, stretches: Tensor, bits: int, scale_type: torch.dtype) -> Tensor:
    """[stretches, ...]: scales to try for the blocks along the last axis, on a grid centred on zero.

    Such a grid needs no zero points, which cost a tenth of a decode step on AVX2. It has one more code below zero than
    above, so a scale takes the sign that gives that code to the block's largest value.
    """
    low, high = blocks.aminmax(dim=-1)
    # A finer grid gains less by clipping.
    stretches = 1 + (stretches.reshape(-1, *[1] * low.dim()) - 1) / 2 ** (bits - 4)
    sizes = (torch.maximum(-low, high) / 2 ** (bits - 1) * stretches).clamp(min=1e-7).to(scale_type).float()
    return torch.where(high > -low, -sizes, sizes)


def search_scales(blocks: Tensor, bits: int, scale_type: torch.dtype) -> Tensor:
    """For each block of [rows, blocks, block], the scale whose nearest codes have the least error."""
    middle, best = 2 ** (bits - 1), torch.empty(blocks.shape[:2])
    step = max(1, _CACHED_ELEMENTS // blocks[0].numel())
    for start in range(0, len(blocks), step):
        part = blocks[start : start + step]
        scales = centred_scales(part, _STRETCHES, bits, scale_type).unsqueeze(-1)
        errors = (part / scales).round_().clamp_(-middle, middle - 1).mul_(scales).sub_(part)
        best[start : start + step] = scales.gather(0, errors.norm(dim=-1, keepdim=True).argmin(0, True))[0, ..., 0]
    return best


def to_codes(values: Tensor, scales: Tensor, zeros: Tensor | int, bits: int) -> Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)


def round_to_nearest(matrix: Tensor, bits: int, scale_type: torch.dtype = torch.float32) -> Tensor | Quantized:
    """The matrix quantized, or as it is if no block divides its rows."""
    block = block_size(matrix.shape[1])
    if block is None:
        return matrix
    result = Quantized.empty(matrix, bits)
    for rows in row_chunks(matrix):
        blocks = matrix[rows].float().reshape(-1, matrix.shape[1] // block, block)
        if bits in (5, 6):  # these have no zero points
            scales = search_scales(blocks, bits, scale_type)
            zeros = torch.full_like(scales, 2 ** (bits - 1))
        else:
            scales, zeros = fit_grid(blocks.amin(-1), blocks.amax(-1), bits, scale_type)
        result.scales[rows], result.zeros[rows] = scales, zeros
        result.codes[rows] = to_codes(blocks, scales.unsqueeze(-1), zeros.unsqueeze(-1), bits)
    return result
