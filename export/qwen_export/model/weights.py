"""The forms that a weight takes on its way from the checkpoint to the graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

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
    order: Tensor | None = None  # int32 [columns]: the input that each stored column takes, as in GPTQ's act-order
    turned: bool = False  # whether each block of inputs goes through the Hadamard matrix first

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.codes.shape[2]

    @property
    def centred(self) -> bool:
        """Whether every zero point is the middle code, which is what MatMulNBits assumes when it is given none."""
        return bool((self.zeros == 2 ** (self.bits - 1)).all())

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def float(self) -> Tensor:
        blocks = self.codes.float().sub_(self.zeros.unsqueeze(-1)).mul_(self.scales.unsqueeze(-1))
        matrix = (blocks @ hadamard(blocks.shape[-1]) if self.turned else blocks).flatten(-2)
        return matrix if self.order is None else matrix[..., self.order.argsort()]

    def in_blocks_of(self, block: int) -> "Quantized":
        """The same matrix, in blocks that divide its own."""
        scales, zeros = (part.repeat_interleave(self.codes.shape[-1] // block, 1) for part in (self.scales, self.zeros))
        return replace(self, codes=self.codes.reshape(len(scales), -1, block), scales=scales, zeros=zeros)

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
    used_bits: int  # 5 and 6 are stored in 8
    order: Tensor | None
    turned: bool
    ends: Tensor | None = None  # of each row's codes, if those are changes to a finer table's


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


def hadamard(size: int) -> Tensor:
    """Sylvester's, scaled so that it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * float(size**-0.5)


def row_chunks(matrix: Tensor | Quantized) -> Iterator[slice]:
    """Slices of rows that are small in float32, whatever the size of the vocabulary."""
    rows, columns = matrix.shape
    step = max(1, _CHUNK_ELEMENTS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))
