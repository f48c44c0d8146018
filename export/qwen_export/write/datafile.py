"""Stream weights into the data file, in the layout that the graph's operators read."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor

from qwen_export.model.float_forms import Holding, narrowest_holding
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Packed, Quantized, Stage, Transposed, Weight
from qwen_export.quantize.derived import derive
from qwen_export.quantize.packing import pack, widen
from qwen_export.recipe import Recipe
from qwen_export.write.stacks import stack_experts
from qwen_runtime.errors import InputError
from qwen_runtime.format.integrity import ALIGNMENT, samples_record

_WRITE_ELEMENTS = 2**22
_NOT_MULTIPLIED = (*FLOAT_MATRICES, "conv", "position_table")  # by the native product
ONNX_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.uint8: ir.DataType.UINT8,
    torch.int32: ir.DataType.INT32,
}
_TORCH_TYPES = {onnx: dtype for dtype, onnx in ONNX_TYPES.items()} | {ir.DataType.UINT4: torch.uint8}


@dataclass(frozen=True)
class Extent:
    """Where one initializer lies in the data file."""

    name: str
    offset: int
    length: int
    dtype: ir.DataType
    shape: tuple[int, ...]
    transposed: bool = False
    holding: Holding | None = None  # of a matrix that the native kernels multiply by, unquantized

    def stand_in(self, device: str = "cpu") -> Tensor:
        return torch.empty(self.shape, dtype=_TORCH_TYPES[self.dtype], device=device)


@dataclass(frozen=True)
class PackedExtents:
    codes: Extent
    scales: Extent
    zeros: Extent | None
    bits: int
    block: int
    shape: tuple[int, int]
    used_bits: int
    order: Extent | None
    turned: bool
    ends: Extent | None = None

    @property
    def extents(self) -> list[Extent]:
        return [extent for extent in (self.codes, self.scales, self.zeros, self.order, self.ends) if extent]


Stored = Extent | PackedExtents


def as_weight(item: Stored, stand_in: Callable[[Extent], Tensor]) -> Weight:
    """What the definition takes in place of a stored weight."""
    if isinstance(item, Extent):
        return Transposed(stand_in(item)) if item.transposed else stand_in(item)
    zeros, order, ends = (stand_in(extent) if extent else None for extent in (item.zeros, item.order, item.ends))
    codes, scales = stand_in(item.codes), stand_in(item.scales)
    return Packed(codes, scales, zeros, item.bits, item.block, item.shape, item.used_bits, order, item.turned, ends)


class DataWriter:
    def __init__(self, file: BinaryIO, recipe: Recipe, tied: bool, compact: bool = False) -> None:
        self._file, self._recipe, self._tied, self._compact = file, recipe, tied, compact
        self._digest = hashlib.sha256()
        self.stored: dict[str, dict[str, Stored]] = {}

    def add(self, stage: Stage) -> None:
        stored = self.stored[stage.name] = {}
        for key, weight in stack_experts(stage).items():
            name = f"{stage.name}.{key}"
            if name == "head.table" and self._tied:
                stored[key] = self.stored["embedding"]["table"]
            elif isinstance(weight, Quantized):
                finer = stage.weights["table"] if self._compact and key == "coarse_table" else None
                stored[key] = self._write_quantized(name, weight, finer if isinstance(finer, Quantized) else None)
            else:
                stored[key] = self._write_floats(name, key, weight)

    def finish(self) -> tuple[int, str]:
        """End the file with its two digests. A graph knows it by the last. Returns the size and that digest."""
        self._file.flush()
        with open(self._file.name, "rb") as written:
            self._append(samples_record(written.fileno(), self._file.tell()))
        digest = self._digest.hexdigest()
        self._file.write(digest.encode())
        return self._file.tell(), digest

    def _write_floats(self, name: str, key: str, tensor: Tensor) -> Extent:
        """Stock kernels would widen 16 bits at load, slowly and in more memory. So only a compact file has those."""
        recipe, transposed = self._recipe, tensor.dim() == 2 and not key.endswith("table")
        is_whole = recipe.exact or name.startswith("vision.blocks.")
        is_native_matrix = is_whole and tensor.dim() > 1 and key not in _NOT_MULTIPLIED
        holding = narrowest_holding(tensor) if is_native_matrix and "native" in recipe.carried_graphs else None
        dtype = holding.dtype if holding and self._compact else recipe.dtype
        extent = self._write(name, tensor.T if transposed else tensor, dtype)
        return replace(extent, transposed=transposed, holding=holding)

    def _write_quantized(self, name: str, matrix: Quantized, finer: Quantized | None) -> PackedExtents:
        if name.endswith(".table") and matrix.bits < 8 and not self._compact:
            matrix = widen(matrix)  # which stock kernels look up as any table of 8 bits
        used_bits = matrix.bits
        if used_bits in (5, 6) and (finer or not self._compact):
            matrix = widen(matrix)

        def write_codes(part: str, codes: Tensor, shape: Sequence[int]) -> Extent:
            if self._recipe.graph == "fused":
                return self._write(f"{name}.{part}", pack(codes, matrix.bits), torch.uint8)
            # ONNX's own 4-bit type packs a whole tensor end to end, not row by row.
            extent = self._write(f"{name}.{part}", pack(codes.flatten(), matrix.bits), torch.uint8)
            dtype = ir.DataType.UINT4 if matrix.bits == 4 else ir.DataType.UINT8
            return replace(extent, dtype=dtype, shape=tuple(shape))

        # DequantizeLinear, and CUDA's GatherBlockQuantized on 8-bit tables, need their zero points spelt out.
        implied = self._recipe.graph == "fused" and used_bits < 8 and matrix.centred
        whole_rows = matrix.codes.flatten(-2)
        scale_type = self._recipe.scale_type
        if not (self._compact and matrix.scales.to(scale_type).float().equal(matrix.scales)):
            scale_type = self._recipe.dtype
        is_stack = whole_rows.dim() == 3
        if finer:
            changes, ends = derive(matrix, used_bits, finer)
            codes = self._write(f"{name}.changes", changes, torch.uint8)
        else:
            codes = write_codes("codes", whole_rows if is_stack else matrix.codes, whole_rows.shape)
        return PackedExtents(
            codes,
            self._write(f"{name}.scales", matrix.scales, scale_type),
            None if implied else write_codes("zeros", matrix.zeros, matrix.zeros.shape),
            matrix.bits,
            matrix.codes.shape[-1],
            (whole_rows.shape[:-1].numel(), whole_rows.shape[-1]),
            used_bits,
            None if matrix.order is None else self._write(f"{name}.order", matrix.order, torch.int32),
            matrix.turned,
            self._write(f"{name}.ends", ends, torch.int32) if finer else None,
        )

    def _write(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Extent:
        self._append(bytes(-self._file.tell() % ALIGNMENT))
        offset = self._file.tell()
        for piece in tensor.flatten().split(_WRITE_ELEMENTS):
            piece = piece.to(dtype).contiguous()
            if dtype == torch.float16 and not piece.isfinite().all():
                raise InputError(f"{name} has values too large for fp16; export in bf16")
            self._append(piece.view(torch.uint8).numpy().data)
        return Extent(name, offset, self._file.tell() - offset, ONNX_TYPES[dtype], tuple(tensor.shape))

    def _append(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._file.write(data)
