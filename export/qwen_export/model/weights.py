"""The forms that a weight takes on its way from the checkpoint to the graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**22
_BLOCKS = (128, 64, 32, 16)


@dataclass(frozen=True)
class Quantized:
    """A matrix [rows, columns] as (code - zero) * scale, with one zero and scale per block of a row."""

    codes: Tensor  # uint8 [rows, blocks, block], one code per byte
    scales: Tensor  # float32 [rows, blocks]
    zeros: Tensor  # uint8 [rows, blocks]
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.codes.shape[2]

    @property
    def centred(self) -> bool:
        """Whether every zero point is the middle code, which is what MatMulNBits assumes when it is given none."""
        return bool((self.zeros == 2 ** (self.bits - 1)).all())

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return Quantized(self.codes[rows], self.scales[rows], self.zeros[rows], self.bits)

    def float(self) -> Tensor:
        return self.codes.float().sub_(self.zeros.unsqueeze(-1)).mul_(self.scales.unsqueeze(-1)).flatten(-2)

    @staticmethod
    def empty(like: Tensor, bits: int) -> "Quantized":
        block = block_size(like.shape[1])
        assert block is not None
        grid = (like.shape[0], like.shape[1] // block)
        codes, zeros = torch.empty(*grid, block, dtype=torch.uint8), torch.empty(grid, dtype=torch.uint8)
        return Quantized(codes, torch.empty(grid), zeros, bits)


@dataclass(frozen=True)
class Packed:
    """A Quantized matrix as the graph's operators read it."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    block: int
    shape: tuple[int, int]


@dataclass(frozen=True)
class Transposed:
    """A float matrix as MatMul reads it: [columns, rows]."""

    matrix: Tensor


Weight = Tensor | Quantized | Packed | Transposed


@dataclass(frozen=True)
class Stage:
    """The weights of the embedding, one layer or the head. The exporter holds one stage at a time."""

    name: str
    weights: Mapping[str, Tensor | Quantized]
    layer: int | None = None


def block_size(columns: int) -> int | None:
    """The largest block, and so the fastest, that divides a row. Arm's and CUDA's kernels want no remainder."""
    return next((block for block in _BLOCKS if columns % block == 0), None)


def row_chunks(matrix: Tensor | Quantized) -> Iterator[slice]:
    """Slices of rows that are small in float32, whatever the size of the vocabulary."""
    rows, columns = matrix.shape
    step = max(1, _CHUNK_ELEMENTS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))
