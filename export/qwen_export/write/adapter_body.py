"""Factors in the layout that runtime/native/core/adapters.h draws."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.read.factors import Factors
from qwen_runtime.format.contract import Metadata

_STRIP, _RANKS_AT_ONCE, _ALIGNMENT = 16, 4, 64
_ENTRY_FIELDS = 7


def factor_type(metadata: Metadata) -> torch.dtype:
    """On a base that loses nothing, an adapter loses nothing either."""
    return torch.float32 if metadata.precision == "fp32" else torch.bfloat16


def adapter_body(matrices: list[Factors | None], dtype: torch.dtype) -> bytes:
    entries = np.zeros((len(matrices), _ENTRY_FIELDS), np.int64)
    body = bytearray(entries.nbytes)

    def add(array: Tensor) -> int:
        body.extend(bytes(-len(body) % _ALIGNMENT))
        offset = len(body)
        body.extend(array.contiguous().view(torch.uint8).numpy().data)
        return offset

    for entry, factors in zip(entries, matrices, strict=True):
        if factors is not None and factors.up.any():
            down = F.pad(factors.down, (0, 0, 0, -len(factors.down) % _RANKS_AT_ONCE))
            up, firsts = _in_strips(factors.up)
            sizes = (len(factors.up), down.shape[1], len(down), up.shape[1])
            entry[:] = (*sizes, add(down.to(dtype)), add(up.to(dtype)), add(firsts.int()))
    body[: entries.nbytes] = entries.tobytes()
    return bytes(body)


def change_in(body: bytes, number: int, dtype: torch.dtype) -> Tensor | None:
    """What the kernels will add to one matrix."""
    rows, columns, rank, depth, *offsets = np.frombuffer(
        body, np.int64, _ENTRY_FIELDS, 8 * _ENTRY_FIELDS * number
    ).tolist()
    if rank == 0:
        return None
    strips = -(-rows // _STRIP)
    forms = [(dtype, rank * columns), (dtype, strips * depth * _STRIP), (torch.int32, strips)]
    down, up, firsts = (
        torch.frombuffer(bytearray(body[offset : offset + count * kind.itemsize]), dtype=kind)
        for offset, (kind, count) in zip(offsets, forms, strict=True)
    )
    taken = down.reshape(rank, columns)[firsts.clamp(min=0)[:, None] + torch.arange(depth)].float()
    change = up.reshape(strips, depth, _STRIP).mT.float() @ taken * (firsts >= 0)[:, None, None]
    return change.flatten(0, 1)[:rows]


def _in_strips(up: Tensor) -> tuple[Tensor, Tensor]:
    """[strips, depth, 16], with only the run of ranks that each strip uses, and where each run starts."""
    rank = up.shape[1]
    strips = F.pad(up, (0, 0, 0, -len(up) % _STRIP)).unflatten(0, (-1, _STRIP)).mT
    is_used = strips.ne(0).any(2)
    first, end = is_used.int().argmax(1), rank - is_used.flip(1).int().argmax(1)
    depth = int((end - first)[is_used.any(1)].max())
    first = first.clamp(max=rank - depth)
    ranks = (first[:, None] + torch.arange(depth))[:, :, None].expand(-1, -1, _STRIP)
    return strips.gather(1, ranks), first.where(is_used.any(1), -1)
