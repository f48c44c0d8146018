"""The reference operators as they are exported with standard ONNX operators only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.ops.base import Ops, dense
from qwen_export.weights import Packed, Weight

LABEL_PREFIX = "hidden."
_END = 2**62


class PortableOps(Ops):
    """Overrides only what plain torch would export badly, or cannot express."""

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        if not isinstance(table, Packed):
            return F.embedding(ids, dense(table))
        codes, scales, zeros = (F.embedding(ids, part).float() for part in (table.codes, table.scales, table.zeros))
        return self.merge_last((self.divide_last(codes, table.block) - zeros.unsqueeze(-1)) * scales.unsqueeze(-1))

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if isinstance(weight, Packed):
            inputs = [weight.codes, weight.scales, weight.zeros]
            weight = node("DequantizeLinear", inputs, weight.shape, x.dtype, axis=1, block_size=weight.block)
        # Gemm reads [out, in] as it is stored, so a tied table needs no transposed copy.
        rows, columns = weight.shape
        inputs = [x.reshape(-1, columns), dense(weight), *([] if bias is None else [dense(bias)])]
        y = node("Gemm", inputs, (inputs[0].shape[0], rows), x.dtype, transB=1)
        return y.reshape(x.shape[0], -1, rows)

    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return nodes("Split", [x, torch.tensor(sizes)], [((*x.shape[:-1], size), x.dtype) for size in sizes], axis=-1)

    # In Reshape, 0 copies a dimension. That spares each call a chain of shape arithmetic.
    def divide_last(self, x: Tensor, size: int) -> Tensor:
        tail = [x.shape[-1] // size, size]
        return node("Reshape", [x, torch.tensor([0] * (x.dim() - 1) + tail)], (*x.shape[:-1], *tail), x.dtype)

    def merge_last(self, x: Tensor) -> Tensor:
        size = x.shape[-2] * x.shape[-1]
        return node("Reshape", [x, torch.tensor([0] * (x.dim() - 2) + [size])], (*x.shape[:-2], size), x.dtype)

    def keep_last(self, x: Tensor, count: Tensor) -> Tensor:
        # -count, by way of the length: ONNX Runtime keeps arithmetic on shapes on the host, where Slice reads it.
        length = node("Shape", [x], (1,), torch.int64, start=1, end=2)
        start = (length - count) - length
        # torch is told that the length is unchanged. What follows must never read it from a shape.
        return node("Slice", [x, start, torch.tensor([_END]), torch.tensor([1])], x.shape, x.dtype)

    def label(self, x: Tensor, name: str) -> Tensor:
        return torch.onnx.ops.symbolic(
            "Identity", [x], dtype=x.dtype, shape=x.shape, metadata_props={"label": LABEL_PREFIX + name}
        )


def node(op: str, inputs: Sequence[Tensor | None], shape: Sequence[Any], dtype: torch.dtype, **attrs: Any) -> Tensor:
    return nodes(op, inputs, [(shape, dtype)], **attrs)[0]


def nodes(
    op: str, inputs: Sequence[Tensor | None], outputs: Sequence[tuple[Sequence[Any], torch.dtype]], **attrs: Any
) -> Sequence[Tensor]:
    """Emit one ONNX node."""
    if not torch.onnx.is_in_onnx_export():  # there, torch's symbolic operators return zeros
        raise RuntimeError(f"{op} can only be exported, not run")
    shapes, dtypes = zip(*outputs, strict=True)
    version = 1 if "::" in op else None
    return torch.onnx.ops.symbolic_multi_out(op, inputs, attrs, dtypes=dtypes, shapes=shapes, version=version)
