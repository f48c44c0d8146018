"""Two sound computations can break a router's near tie differently. From there on they cannot be compared exactly."""

import numpy as np
import torch
from torch import Tensor

from qwen_export.model.config import Config, Experts
from qwen_export.model.ops.base import Ops, Weights
from qwen_export.verify.errors import errors_by_position
from qwen_runtime.runners.base import Floats


class TieNotingOps(Ops):
    """`tolerance` is the relative error that sound computations may have."""

    def __init__(self, config: Config, tolerance: float, rope_type: torch.dtype = torch.float32) -> None:
        super().__init__(config, rope_type)
        self.tolerance = tolerance
        self.ties: dict[str, list[int]] = {}  # by stage: the positions whose last expert was barely chosen

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        margins = -scores[0].sort(descending=True).values.diff()[:, experts.active - 1 : experts.active]
        doubt = self.tolerance * scores[0].square().mean(-1, keepdim=True).sqrt().clamp(min=1)
        self.ties[f"layers.{experts.layers[len(self.ties)]}"] = (margins < doubt).nonzero()[:, 0].tolist()
        return super().routed(experts, x, scores, w)


class Comparison:
    """Takes the stages in order. If the first position to diverge is at a tie, it and all after it are dropped."""

    def __init__(self, ops: TieNotingOps, positions: int) -> None:
        self._ties, self._tolerance, self.positions = ops.ties, ops.tolerance, positions

    def worst_error(self, stage: str, actual: Floats, expected: Floats) -> float:
        errors = errors_by_position(actual, expected)[: self.positions]
        first = int(np.argmin(errors <= self._tolerance))
        if first > 0 and first in self._ties.get(stage, ()):
            self.positions = first
        return float(errors[: self.positions].max())
