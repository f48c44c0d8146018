"""Error-compensating rounding (GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, 2022).

Columns are rounded one by one, and each one's error is made up for, as far as the inputs' correlations allow,
by the columns that are still free. Each block is rounded at several scales, and a row keeps the best.
"""

import math

import torch
from torch import Tensor

from qwen_export.model.weights import Quantized, block_size
from qwen_export.quantize.products import rough_product
from qwen_export.quantize.rounding import centred_scales
from qwen_export.quantize.sensitivity import RowFeedback, Sensitivity

DAMPING = 0.03
_STRETCHES = torch.linspace(0.85, 1.09, 9)
_PANEL = 16  # columns, whose share of earlier errors is added in one product
_BAND = 128
_MOST_ROWS = 1024  # at a time, so that all their candidates stay in the processor's cache
_LEAST_GROUPS = 8  # of rows, if each makes up for the earlier ones


def add_products(inputs: Tensor, sums: Tensor | None = None) -> Tensor:
    """sums += inputs.T @ inputs, for inputs of [tokens, columns]. That is symmetric, so half is computed."""
    columns = inputs.shape[1]
    sums = torch.zeros(columns, columns) if sums is None else sums
    for start in range(0, columns, _BAND):
        end = start + _BAND
        sums[start:end, start:] += inputs[:, start:end].T @ inputs[:, start:]
        sums[end:, start:end] = sums[start:end, end:].T
    return sums


class Moments:
    """The second moments of a matrix's inputs, damped and factored. It uses up the sums of `add_products`."""

    def __init__(self, sums: Tensor, damping: float = DAMPING) -> None:
        diagonal = sums.diagonal()
        diagonal += damping * (diagonal + diagonal.mean()) + 1e-12  # do not trust a small sample too far
        blocks = diagonal.reshape(-1, block_size(len(sums)) or 1)
        # The weightiest block, and its weightiest column, come first, since those have the most helpers.
        within = blocks.argsort(dim=1, descending=True, stable=True)
        self.blocks = blocks.sum(1).argsort(descending=True, stable=True)
        self.order = (within[self.blocks] + self.blocks.unsqueeze(1) * blocks.shape[1]).flatten()
        backward = self.order.flip(0)
        torch.index_select(sums[backward], 1, backward, out=sums)
        # In that order, moments = upper @ upper.T.
        self.upper: Tensor = torch.linalg.cholesky(sums).flip(0, 1)

    def solve(self, right: Tensor) -> Tensor:
        """moments⁻¹ @ right"""
        half = torch.linalg.solve_triangular(self.upper, right[self.order], upper=True)
        solution: Tensor = torch.linalg.solve_triangular(self.upper.T, half, upper=False)
        return solution[self.order.argsort()]


def round_with_feedback(
    matrix: Tensor, moments: Moments, bits: int, scale_type: torch.dtype, sensitivity: Sensitivity | None = None
) -> Quantized:
    """With a sensitivity, later rows also make up for the errors of earlier ones."""
    result, feedback = Quantized.empty(matrix, bits), moments.upper / moments.upper.diagonal()
    result.zeros.fill_(2 ** (bits - 1))
    count = math.ceil(len(matrix) / _MOST_ROWS)
    if sensitivity is None:
        for rows in torch.arange(len(matrix)).chunk(count):
            _round_rows(matrix[rows].float(), moments, feedback, scale_type, result, rows)
        return result
    owed = RowFeedback(sensitivity, matrix.shape[1])
    for rows in sensitivity.order(matrix).chunk(max(count, _LEAST_GROUPS)):
        _round_rows(matrix[rows] + owed.shift(rows), moments, feedback, scale_type, result, rows)
        owed.settle(rows, matrix[rows] - result[rows].float())
    return result


def _round_rows(
    targets: Tensor, moments: Moments, feedback: Tensor, scale_type: torch.dtype, result: Quantized, rows: Tensor
) -> None:
    """Into those rows of the result."""
    size, middle, weights = result.codes.shape[-1], 2 ** (result.bits - 1), moments.upper.diagonal()
    errors = targets.T[moments.order]  # each column becomes its error
    whole = rough_product(moments.upper.T, errors)
    codes, missed = torch.empty(errors.shape), torch.empty(errors.shape)
    scales = torch.empty(len(moments.blocks), len(rows))
    for start, block in zip(range(0, len(errors), size), moments.blocks.tolist(), strict=True):
        own = slice(start, start + size)
        wanted = torch.addmm(errors[own], feedback[:start, own].T, errors[:start])
        candidates = centred_scales(wanted.T, _STRETCHES, result.bits, scale_type)
        tried, left = _round_block(errors[own], wanted, feedback[own, own], candidates, middle)
        losses = (weights[own].square() @ left.square().flatten(1)).view_as(candidates) * candidates.square()
        best = losses.argmin(0), torch.arange(len(rows))
        scales[block], codes[own] = candidates[best], tried[:, *best]
        missed[own] = left[:, *best] * scales[block] * weights[own, None]  # which is upper.T @ errors
        errors[own] -= codes[own] * scales[block]
    # Clipping shrinks a row a little. Rescale it by the factor that fits the outputs best.
    kept = whole - missed
    correction = 1 + (missed * kept).sum(0) / kept.square().sum(0).clamp(min=1e-30)
    result.codes[rows] = codes.add_(middle).byte()[moments.order.argsort()].T.reshape(len(rows), -1, size)
    result.scales[rows] = (scales * correction).T.to(scale_type).float()


def _round_block(
    columns: Tensor, wanted: Tensor, feedback: Tensor, scales: Tensor, middle: int
) -> tuple[Tensor, Tensor]:
    """The codes less the middle, and by how many steps each misses its target: [columns, candidates, rows].

    `wanted` is the columns with what they owe to earlier blocks. `scales` is [candidates, rows].
    """
    errors, targets = ((part.unsqueeze(1) / scales).flatten(1) for part in (columns, wanted))
    codes, shares = torch.empty(errors.shape), feedback.T.contiguous()
    for start in range(0, len(columns), _PANEL):
        panel = slice(start, start + _PANEL)
        targets[panel].addmm_(shares[panel, :start], errors[:start])
        for index, (target, code, error) in enumerate(zip(targets[panel], codes[panel], errors[panel], strict=True)):
            target.addmv_(errors[start : start + index].T, shares[start + index, start : start + index])
            error.sub_(torch.round(target, out=code).clamp_(-middle, middle - 1))
    return codes.unflatten(1, scales.shape), targets.sub_(codes).unflatten(1, scales.shape)
