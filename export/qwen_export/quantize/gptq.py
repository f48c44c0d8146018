"""Error-compensating rounding (GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, 2022).

Columns are rounded one by one, and each one's error is made up for, as far as the inputs' correlations allow,
by the columns that are still free.
"""

import torch
from torch import Tensor

from qwen_export.model.weights import Quantized
from qwen_export.quantize.products import rough_product
from qwen_export.quantize.rounding import search_scales, to_codes

DAMPING = 0.03
_PANEL = 64
_BAND = 256
_CHUNK_ELEMENTS = 2**23


class Moments:
    """The second moments of a matrix's inputs, [tokens, columns], damped and factored."""

    def __init__(self, inputs: Tensor, damping: float = DAMPING) -> None:
        columns = inputs.shape[1]
        moments = torch.empty(columns, columns)
        for start in range(0, columns, _BAND):  # the matrix is symmetric, so compute half
            band = inputs[:, start : start + _BAND].T @ inputs[:, start:]
            moments[start : start + _BAND, start:], moments[start:, start : start + _BAND] = band, band.T
        diagonal = moments.diagonal()
        diagonal += damping * (diagonal + diagonal.mean()) + 1e-12  # do not trust a small sample too far
        self.order = diagonal.argsort(descending=True, stable=True)  # the weightiest column has the most helpers
        backward = self.order.flip(0)
        # In that order, moments = upper @ upper.T.
        self.upper: Tensor = torch.linalg.cholesky(moments[backward][:, backward]).flip(0, 1)

    def solve(self, right: Tensor) -> Tensor:
        """moments⁻¹ @ right"""
        half = torch.linalg.solve_triangular(self.upper, right[self.order], upper=True)
        solution: Tensor = torch.linalg.solve_triangular(self.upper.T, half, upper=False)
        return solution[self.order.argsort()]


def round_with_feedback(matrix: Tensor, moments: Moments, bits: int, scale_type: torch.dtype) -> Quantized:
    result = Quantized.empty(matrix, bits)
    order, block = moments.order, result.codes.shape[-1]
    importance = moments.upper.diagonal()[order.argsort()].reshape(-1, block)  # of error that cannot be made up for
    feedback = moments.upper / moments.upper.diagonal()
    step = max(1, _CHUNK_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        chunk = matrix[rows].float()
        scales = search_scales(chunk.reshape(len(chunk), -1, block), importance, bits, scale_type)
        columns = chunk.T[order]
        whole = rough_product(moments.upper.T, columns)
        codes, left = _round_columns(columns, feedback, scales.T.contiguous(), order // block, bits)
        # Clipping shrinks a row a little. Rescale it by the factor that fits the outputs best.
        missed = left.mul_(moments.upper.diagonal().unsqueeze(1))  # which is upper.T @ errors
        kept = whole - missed
        correction = 1 + (missed * kept).sum(0) / kept.square().sum(0).clamp(min=1e-30)
        result.codes[rows] = codes[order.argsort()].T.reshape(len(chunk), -1, block)
        result.scales[rows], result.zeros[rows] = (scales * correction.unsqueeze(1)).to(scale_type), 2 ** (bits - 1)
    return result


def _round_columns(
    columns: Tensor, feedback: Tensor, scales: Tensor, blocks: Tensor, bits: int
) -> tuple[Tensor, Tensor]:
    """The codes, and by how much each misses its target. `columns` is [columns, rows]; each becomes its error."""
    codes, targets = torch.empty(columns.shape, dtype=torch.uint8), torch.empty(columns.shape)
    for start in range(0, len(columns), _PANEL):
        panel = slice(start, start + _PANEL)
        torch.addmm(columns[panel], feedback[:start, panel].T, columns[:start], out=targets[panel])
        for index, block in enumerate(blocks[panel].tolist(), start):
            target = targets[index].addmv_(columns[start:index].T, feedback[start:index, index])
            scale, zero = scales[block], 2 ** (bits - 1)
            codes[index] = code = to_codes(target, scale, zero, bits)
            rounded = code.sub_(zero).mul_(scale)
            columns[index].sub_(rounded)
            target.sub_(rounded)
    return codes, targets
