"""The narrowest form in which the native kernels can hold an unquantized matrix, with no bit of it lost.

runtime/native/kernels/float_panel.h draws the forms.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**20
_HIGH_BYTES = 16
_MOST_CORRECTIONS = 1e-3  # as a share of the weights. Beyond it, they cost more time than the narrower form saves.


class FloatForm(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INDEXED = 3  # a bfloat16 in 12 bits: its low byte, and an index into a table of high bytes


FORMS = {torch.float32: FloatForm.FLOAT32, torch.float16: FloatForm.FLOAT16, torch.bfloat16: FloatForm.BFLOAT16}


class Holding(NamedTuple):
    form: FloatForm
    high_bytes: tuple[int, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type of tensor that holds it too."""
        return next((dtype for dtype, form in FORMS.items() if form is self.form), torch.bfloat16)


def narrowest_holding(matrix: Tensor) -> Holding:
    """By its values and not its type, since many float32 checkpoints were widened from 16 bits."""
    chunks = matrix.flatten().split(_CHUNK_ELEMENTS)

    def fits(dtype: torch.dtype) -> bool:
        return matrix.dtype == dtype or all(chunk.to(dtype).float().equal(chunk.float()) for chunk in chunks)

    if not fits(torch.bfloat16):
        return Holding(FloatForm.FLOAT16 if fits(torch.float16) else FloatForm.FLOAT32)
    counts = torch.zeros(256, dtype=torch.int64)
    for chunk in chunks:
        counts += chunk.bfloat16().view(torch.uint8)[1::2].bincount(minlength=256)
    commonest = counts.argsort(descending=True, stable=True)[:_HIGH_BYTES]
    if matrix.numel() - int(counts[commonest].sum()) > _MOST_CORRECTIONS * matrix.numel():
        return Holding(FloatForm.BFLOAT16)
    return Holding(FloatForm.INDEXED, tuple(commonest.tolist()))
