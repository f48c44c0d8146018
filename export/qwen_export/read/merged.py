"""Weights with an adapter's change in them, which is worked out each time that one is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_export.read.tensors import Header

ALL = slice(None)


class Factor(NamedTuple):
    """A stored matrix, or a part of one."""

    header: Header
    rows: slice = ALL
    columns: slice = ALL
    transposed: bool = False

    def load(self) -> Tensor:
        part = self.header.load()[self.rows, self.columns].float()
        # One layout for all, so that tied tables with tied factors come out equal to the last bit.
        return (part.T if self.transposed else part).contiguous()


def with_product(base: Header, left: Factor, right: Factor, scale: float) -> Header:
    return Sum(left.header.file, left.header.key, base.shape, base.dtype, base=base, up=left, down=right, scale=scale)


def with_lengths(base: Header, lengths: Header, axis: int) -> Header:
    """DoRA keeps only the direction of each vector along the axis."""
    return _changed(
        base, lengths, lambda weight: weight * (lengths.load().float() / weight.norm(dim=axis)).unsqueeze(axis)
    )


def with_rows(base: Header, indices: list[int], rows: Header) -> Header:
    return _changed(base, rows, lambda weight: weight.index_copy(0, torch.tensor(indices), rows.load().float()))


@dataclass(frozen=True, kw_only=True)
class Sum(Header):
    """Plain LoRA, which is all that can also be left unmerged."""

    base: Header
    up: Factor
    down: Factor
    scale: float

    def load(self) -> Tensor:
        return torch.addmm(self.base.load().float(), self.up.load(), self.down.load(), alpha=self.scale)


@dataclass(frozen=True)
class _Changed(Header):
    base: Header = field(kw_only=True)
    change: Callable[[Tensor], Tensor] = field(kw_only=True, compare=False)

    def load(self) -> Tensor:
        return self.change(self.base.load().float())


def _changed(base: Header, cause: Header, change: Callable[[Tensor], Tensor]) -> Header:
    return _Changed(cause.file, cause.key, base.shape, base.dtype, base=base, change=change)
