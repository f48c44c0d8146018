"""Two sound computations can break a router's near tie differently. From there on they cannot be compared exactly."""

import numpy as np
import torch
from torch import Tensor

from qwen_export.model.config import Config, Experts
from qwen_export.model.ops.base import Ops, Weights
from qwen_export.verify import limits
from qwen_export.verify.errors import errors_by_position
from qwen_runtime.backend.base import Floats


class TieNotingOps(Ops):
    def __init__(self, config: Config, rope_type: torch.dtype = torch.float32) -> None:
        super().__init__(config, rope_type)
        self.ties: dict[str, list[int]] = {}  # by stage: the positions whose last expert was barely chosen

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        margins = -scores[0].sort(descending=True).values.diff()[:, experts.active - 1 : experts.active]
        self.ties[f"layers.{experts.layers[len(self.ties)]}"] = (margins < limits.ROUTER_TIE).nonzero()[:, 0].tolist()
        return super().routed(experts, x, scores, w)


class Comparison:
    """Takes the stages in order. If the first position to diverge is at a tie, it and all after it are dropped."""

    def __init__(self, ops: TieNotingOps, positions: int) -> None:
        self._ties, self.positions = ops.ties, positions

    def worst_error(self, stage: str, actual: Floats, expected: Floats) -> float:
        errors = errors_by_position(actual, expected)[: self.positions]
        first = int(np.argmin(errors <= limits.EXACT_TOLERANCE))
        if first > 0 and first in self._ties.get(stage, ()):
            self.positions = first
        return float(errors[: self.positions].max())
