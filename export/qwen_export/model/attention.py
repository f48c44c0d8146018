"""Causal grouped-query attention over a cache. Ops.normed_attention adds any Q/K norms before it, and gate after."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.rope import rotate


class Cache(NamedTuple):
    key: Tensor  # [batch, kv_heads, length, head_dim]
    value: Tensor


def attend(
    q: Tensor,  # [batch, heads, new, head_dim]
    k: Tensor,  # [batch, kv_heads, new, head_dim], as is v
    v: Tensor,
    past: Cache,
    *,
    positions: Tensor,  # [batch, new]: where each new token stands in the cache
    columns: Tensor,  # 0, 1, ...: the positions in use, past and new
    cos: Tensor,  # [batch, 1, new, pairs]: of each new token's RoPE angles
    sin: Tensor,
    window: int | None,
) -> tuple[Tensor, Cache]:
    """What each query reads, in the shape of q, and the cache with the new tokens in it."""
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    present = Cache(_written(past.key, k, positions, columns), _written(past.value, v, positions, columns))

    keys, values = (part.index_select(2, columns).unsqueeze(2) for part in present)
    groups = (q * q.shape[-1] ** -0.5).unflatten(1, (k.shape[1], -1))  # neighbouring query heads share a KV head
    scores = groups @ keys.transpose(-1, -2)
    weights = scores.masked_fill(unseen(positions, columns, window).unsqueeze(1), -torch.inf).softmax(-1)
    return (weights @ values).flatten(1, 2), present


def unseen(positions: Tensor, columns: Tensor, window: int | None) -> Tensor:
    """[batch, 1, new, columns]: what each new token may not attend to."""
    distance = positions[:, None, :, None] - columns
    return distance < 0 if window is None else (distance < 0) | (distance >= window)


def _written(past: Tensor, new: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """Write by position, growing the cache only if it is too short: one rule serves both cache modes."""
    shortfall = torch.sym_max(columns.shape[0] - past.shape[2], 0)
    return F.pad(past, (0, 0, 0, shortfall)).scatter(2, positions[:, None, :, None].expand_as(new), new)
