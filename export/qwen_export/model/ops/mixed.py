"""A vision tower's products and attention on the native kernels, among stock operators for the rest."""

from typing import Any

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.fused import FusedOps
from qwen_export.model.ops.native import Offsets
from qwen_export.model.ops.portable import node
from qwen_export.model.weights import Weight
from qwen_runtime.format.contract import NATIVE_DOMAIN


class MixedOps(FusedOps):
    file: Tensor  # the graph's input for the data file's bytes

    def __init__(self, config: Config, exact: bool) -> None:
        super().__init__(config)
        self._exact = exact
        self.offsets = Offsets()

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if not self.offsets.can_multiply(weight):
            return super().linear(x, weight, bias)
        matrix = self.offsets.matrix(weight)
        return self._native("Product", x, [], matrix["rows"], bias=self.offsets.of(bias), **matrix)

    def unmasked_attention(self, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        if (width := qkv.shape[-1] // 3) // heads % 16:
            return super().unmasked_attention(qkv, cos, sin, heads)
        return self._native("UnmaskedAttention", qkv, [cos, sin], width, heads=heads, exact=int(self._exact))

    def _native(self, op: str, x: Tensor, others: list[Tensor], width: int, **attributes: Any) -> Tensor:
        """They take matrices, and x is a batch of one."""
        rows = node(
            f"{NATIVE_DOMAIN}::{op}", [self.file, x.squeeze(0), *others], (x.shape[1], width), x.dtype, **attributes
        )
        return rows.unsqueeze(0)
