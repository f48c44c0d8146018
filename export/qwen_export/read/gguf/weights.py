"""One tensor of a GGUF: as floats, or as the codes of a type that our blocks can hold."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from qwen_export.read.gguf.file import Stored
from qwen_export.read.tensors import Codes, Header
from qwen_runtime.errors import InputError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CODE_BITS = {GGMLQuantizationType.Q4_0: 4, GGMLQuantizationType.Q8_0: 8}
_BLOCK = 32


@dataclass(frozen=True)
class Weights(Header):
    """Some stored rows, end to end, which are then put back in order."""

    pieces: tuple[Stored, ...] = ()
    row_order: Tensor | None = field(default=None, compare=False)
    column_order: Tensor | None = field(default=None, compare=False)
    undo: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)

    @property
    def is_integer(self) -> bool:
        kinds, order = {piece.kind for piece in self.pieces}, self.column_order
        keeps_blocks = order is None or all((block.diff() == 1).all() for block in order.split(_BLOCK))
        return len(kinds) == 1 and kinds <= CODE_BITS.keys() and len(self.shape) == 2 and keeps_blocks

    def load(self) -> Tensor:
        tensor = self._rows(list(map(self._floats, self.pieces)))
        tensor = tensor if self.column_order is None else tensor[:, self.column_order]
        return (self.undo(tensor.float()) if self.undo else tensor).reshape(self.shape)

    def codes(self) -> Codes:
        """A block has a scale in fp16, and then its codes. Of 4 bits, the first half are in the low nibbles."""
        bits, rows = CODE_BITS[self.pieces[0].kind], self._rows([torch.from_numpy(x.read()) for x in self.pieces])
        blocks = rows.view(len(rows), -1, 2 + _BLOCK * bits // 8)
        if self.column_order is not None:
            blocks = blocks[:, self.column_order[::_BLOCK] // _BLOCK]
        scales, packed = blocks[..., :2].contiguous().view(torch.float16)[..., 0].float(), blocks[..., 2:]
        codes = packed ^ 128 if bits == 8 else torch.cat([packed & 15, packed >> 4], -1)
        zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        return Codes(codes.flatten(1), zeros, scales, torch.arange(self.shape[1]) // _BLOCK, bits)

    def _rows(self, parts: list[Tensor]) -> Tensor:
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return rows if self.row_order is None else rows[self.row_order]

    def _floats(self, piece: Stored) -> Tensor:
        if piece.kind.name in FLOATS:
            return torch.from_numpy(piece.read()).view(FLOATS[piece.kind.name])
        try:
            with np.errstate(invalid="ignore"):  # the checkpoint names a tensor that is not finite
                return torch.from_numpy(dequantize(piece.read(), piece.kind))
        except NotImplementedError as error:
            raise InputError(f"{self.file}: {self.key} is of the type {piece.kind.name}, which is not read") from error
