"""Which errors in a matrix's outputs the model's predictions feel, so that later rows can cancel those of earlier ones.

This is the other side of two-sided rounding (YAQA: Tseng, Sun and De Sa, 2025). Their second moments of the gradients
are held here as a diagonal and a few directions, which is all that a small sample can tell, and takes little memory.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_DIRECTIONS = 256
_OWN_DAMPING, _MEAN_DAMPING = 1.0, 0.5  # shares of each row's own moment, and of the mean of all


@dataclass(frozen=True)
class Sensitivity:
    """Errors e in the outputs cost |z|² + |directions.T @ z|², where z = weights * e."""

    weights: Tensor  # [rows]
    directions: Tensor  # [rows, few], in bfloat16

    @staticmethod
    def of(gradients: Tensor) -> "Sensitivity":
        """From [tokens, rows]. A few tokens' gradients are huge, so none counts for more than the median's."""
        norms = gradients.norm(dim=1, keepdim=True).clamp(min=1e-30)
        gradients = gradients / norms.clamp(min=norms.median())
        moments = gradients.square().sum(0)
        damping = _OWN_DAMPING * moments + _MEAN_DAMPING * moments.mean() + 1e-12
        gradients /= damping.sqrt()
        directions = _strongest_directions(gradients)
        rest = 1 + (moments / damping - directions.square().sum(1)).clamp(min=0)
        return Sensitivity((damping * rest).sqrt(), (directions / rest.sqrt().unsqueeze(1)).bfloat16())

    def order(self, matrix: Tensor) -> Tensor:
        """The rows that have the most to gain from helpers come first."""
        stakes: Tensor = self.weights * self.directions.float().norm(dim=1) * matrix.norm(dim=1)
        return stakes.argsort(descending=True, stable=True)


class RowFeedback:
    """What the rows that are still free owe to those that are rounded."""

    def __init__(self, sensitivity: Sensitivity, columns: int) -> None:
        self._weights, self._directions = sensitivity.weights.unsqueeze(1), sensitivity.directions.float()
        self._free = torch.eye(self._directions.shape[1]) + self._directions.T @ self._directions
        self._errors = torch.zeros(len(self._free), columns)  # so far, along each direction

    def shift(self, rows: Tensor) -> Tensor:
        """These rows' part of the cheapest change to all free ones."""
        shares: Tensor = torch.linalg.solve(self._free, self._directions[rows].T).T
        return shares @ self._errors / self._weights[rows]

    def settle(self, rows: Tensor, errors: Tensor) -> None:
        own = self._directions[rows]
        self._errors += own.T @ (errors * self._weights[rows])
        self._free -= own.T @ own


def _strongest_directions(samples: Tensor) -> Tensor:
    """[columns, few], whose product with its transpose is nearly samples.T @ samples. By subspace iteration."""
    count = min(_DIRECTIONS, *samples.shape)
    directions = torch.randn(samples.shape[1], count, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        directions = samples.T @ torch.linalg.qr(samples @ directions).Q
    return directions
