"""The reference operators as they are exported with standard ONNX operators only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.ops.base import BatchPlace, Images, Ops, Place, Weights, dense
from qwen_export.model.weights import Packed, Transposed, Weight

LABEL_PREFIX = "hidden."
_END = 2**62
# One token of the delta rule, for every Scan. torch cannot attach it, so the graph's writer does.
SCAN_BODY = """
step (float state, float query, float key, float value, float kept, float strength) => (float next, float read) {
    faded = Mul(state, kept)
    known = MatMul(key, faded)
    missed = Sub(value, known)
    write = Mul(missed, strength)
    column = Transpose <perm = [0, 1, 3, 2]> (key)
    change = Mul(column, write)
    updated = Add(faded, change)
    next = Identity(updated)
    read = MatMul(query, updated)
}
"""


class PortableOps(Ops):
    """Overrides only what plain torch would export badly, or cannot express."""

    def __init__(self, config: Config, rope_type: torch.dtype = torch.float32) -> None:
        super().__init__(config, rope_type)
        self._constants: dict[tuple[int, ...], Tensor] = {}
        self._turns: dict[int, Tensor] = {}

    def integers(self, *values: int) -> Tensor:
        """A constant, made once: tracing takes time for every node."""
        if values not in self._constants:
            self._constants[values] = node("Constant", [], (len(values),), torch.int64, value_ints=list(values))
        return self._constants[values]

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        if not isinstance(table, Packed):
            return F.embedding(ids, dense(table))
        codes, scales, zeros = (
            F.embedding(ids, part).float() for part in (table.codes, table.scales, dense(table.zeros))
        )
        return self.merge_last((self.divide_last(codes, table.block) - zeros.unsqueeze(-1)) * scales.unsqueeze(-1))

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = self.multiply(self._arrange(x, weight) if isinstance(weight, Packed) else x, weight)
        # ONNX Runtime folds this Add into the product wherever its kernel takes a bias.
        return y if bias is None else y + dense(bias)

    def _arrange(self, x: Tensor, weight: Packed) -> Tensor:
        """The inputs as the stored columns take them."""
        if weight.order is not None:
            x = node("Gather", [x, weight.order], x.shape, x.dtype, axis=-1)
        if not weight.turned:
            return x
        if (size := weight.block) not in self._turns:
            signs = [(-1) ** (row & column).bit_count() for row in range(size) for column in range(size)]
            flat = node("Constant", [], (size * size,), x.dtype, value_floats=[sign * size**-0.5 for sign in signs])
            self._turns[size] = node("Reshape", [flat, self.integers(size, size)], (size, size), x.dtype)
        blocks = self.divide_last(x, size)
        return self.merge_last(node("MatMul", [blocks, self._turns[size]], blocks.shape, x.dtype))

    def multiply(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, Transposed):
            return node("MatMul", [x, weight.matrix.to(x.dtype)], (*x.shape[:-1], weight.matrix.shape[1]), x.dtype)
        if isinstance(weight, Packed):
            inputs = [weight.codes, weight.scales, weight.zeros]
            weight = node("DequantizeLinear", inputs, weight.shape, x.dtype, axis=1, block_size=weight.block)
        # Gemm reads [rows, columns] as stored, so a tied table needs no transposed copy.
        rows, columns = weight.shape
        tokens = x.shape[0] * x.shape[1]
        flat = node("Reshape", [x, self.integers(-1, columns)], (tokens, columns), x.dtype)  # older CUDA lacks Flatten
        y = node("Gemm", [flat, dense(weight)], (tokens, rows), x.dtype, transB=1)
        shape = torch.cat([node("Shape", [x], (2,), torch.int64, end=2), self.integers(rows)])
        return node("Reshape", [y, shape], (*x.shape[:2], rows), x.dtype)

    def recur(
        self, net: DeltaNet, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        key_heads = torch.arange(net.value_heads) // (net.value_heads // net.key_heads)
        q, k = (part.index_select(2, key_heads) for part in (q * net.key_dim**-0.5, k))
        rows = [part.unsqueeze(3) for part in (q, k, v, decay.exp().unsqueeze(3), strength.unsqueeze(3))]
        outputs = [(state.shape, state.dtype), (rows[2].shape, v.dtype)]
        axes = {"num_scan_inputs": len(rows), "scan_input_axes": [1] * len(rows), "scan_output_axes": [1]}
        state, heads = nodes("Scan", [state, *rows], outputs, **axes)
        return self.merge_last(heads), state

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        """Standard operators cannot pick weights by token, so every expert runs, and most count for nothing."""
        chances = scores.softmax(-1)
        best, chosen = self.top(chances, experts.active)
        shares = self.replace_at(chances * 0, chosen, best / best.sum(-1, keepdim=True) if experts.normalized else best)
        leading = (*x.shape[:2], experts.count)
        both = self._by_expert("bth,erh->bter", x, w["experts.gate_up"], (*leading, 2 * experts.size))
        gate, up = (self.merge_last(part) for part in self.split(self.divide_last(both, 2), [1, 1]))
        return self._by_expert("btei,ehi->bth", self.silu(gate) * up * shares.unsqueeze(-1), w["experts.down"], x.shape)

    def _by_expert(self, equation: str, x: Tensor, stack: Weight, shape: Sequence[Any]) -> Tensor:
        if isinstance(stack, Packed):
            inputs = [stack.codes, stack.scales, stack.zeros]
            stack = node("DequantizeLinear", inputs, stack.codes.shape, x.dtype, axis=2, block_size=stack.block)
        return node("Einsum", [x, dense(stack)], shape, x.dtype, equation=equation)

    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return nodes("Split", [x, self.integers(*sizes)], [((*x.shape[:-1], size), x.dtype) for size in sizes], axis=-1)

    # In Reshape, 0 copies a dimension. That spares each call a chain of shape arithmetic.
    def divide_last(self, x: Tensor, size: int) -> Tensor:
        tail = [x.shape[-1] // size, size]
        return node("Reshape", [x, self.integers(*[0] * (x.dim() - 1), *tail)], (*x.shape[:-1], *tail), x.dtype)

    def merge_last(self, x: Tensor) -> Tensor:
        size = x.shape[-2] * x.shape[-1]
        return node("Reshape", [x, self.integers(*[0] * (x.dim() - 2), size)], (*x.shape[:-2], size), x.dtype)

    def top_indices(self, x: Tensor, count: int) -> Tensor:
        return self.top(x, count)[1]

    def top(self, x: Tensor, count: int) -> Sequence[Tensor]:
        """The highest values, and their indices."""
        shape = (*x.shape[:-1], count)
        return nodes("TopK", [x, self.integers(count)], [(shape, x.dtype), (shape, torch.int64)], sorted=0)

    def dot_rows(self, rows: Tensor, x: Tensor) -> Tensor:
        column = node("Unsqueeze", [x, self.integers(-1)], (*x.shape, 1), x.dtype)
        return self.merge_last(node("MatMul", [rows, column], (*rows.shape[:-1], 1), x.dtype))

    def replace_at(self, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return node("ScatterElements", [x, indices, values], x.shape, x.dtype, axis=-1)

    def keep_last(self, x: Tensor, place: Place) -> Tensor:
        assert isinstance(place, BatchPlace) and place.keep is not None
        # -keep, by way of the length: ONNX Runtime keeps arithmetic on shapes on the host, where Slice reads it.
        length = node("Shape", [x], (1,), torch.int64, start=1, end=2)
        start = (length - place.keep) - length
        # torch is told that the length is unchanged, so what follows must not read it from a shape.
        return node("Slice", [x, start, self.integers(_END), self.integers(1)], x.shape, x.dtype)

    def shifted(self, positions: Tensor, offsets: Tensor) -> Tensor:
        """torch cannot trace a size that is either 1 or another's."""
        return node("Add", [positions, offsets], (positions.shape[0], 3), positions.dtype)

    def put_rows(self, x: Tensor, images: Images, level: int) -> Tensor:
        width, count = x.shape[-1], images.rows.shape[0]
        flat = node("Reshape", [x, self.integers(-1, width)], (x.shape[0] * x.shape[1], width), x.dtype)
        bounds = [self.integers(number) for number in (level * width, (level + 1) * width, 1)]
        rows = node("Slice", [images.rows, *bounds], (count, width), x.dtype)
        inputs = [flat, images.places.unsqueeze(1), rows]
        put = node("ScatterND", inputs, flat.shape, x.dtype, reduction="add" if level else "none")
        return node("Reshape", [put, node("Shape", [x], (3,), torch.int64)], x.shape, x.dtype)

    def label(self, x: Tensor, name: str) -> Tensor:
        return torch.onnx.ops.symbolic(
            "Identity", [x], dtype=x.dtype, shape=x.shape, metadata_props={"label": LABEL_PREFIX + name}
        )


def node(op: str, inputs: Sequence[Tensor | None], shape: Sequence[Any], dtype: torch.dtype, **attrs: Any) -> Tensor:
    return torch.onnx.ops.symbolic(op, inputs, attrs, dtype=dtype, shape=shape, version=_version(op))


def nodes(
    op: str, inputs: Sequence[Tensor | None], outputs: Sequence[tuple[Sequence[Any], torch.dtype]], **attrs: Any
) -> Sequence[Tensor]:
    """Emit one ONNX node with several outputs."""
    shapes, dtypes = zip(*outputs, strict=True)
    return torch.onnx.ops.symbolic_multi_out(op, inputs, attrs, dtypes=dtypes, shapes=shapes, version=_version(op))


def _version(op: str) -> int | None:
    if not torch.onnx.is_in_onnx_export():  # outside one, torch's symbolic operators return zeros
        raise RuntimeError(f"{op} can only be exported, not run")
    return 1 if "::" in op else None
