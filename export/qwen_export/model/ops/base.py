"""Plain-torch operators: the eager reference, and the base of both exported forms."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.weights import Quantized, Weight, row_chunks
from qwen_export.read.config import Config


class Cache(NamedTuple):
    key: Tensor  # [batch, kv_heads, length, head_dim]
    value: Tensor


class Step(NamedTuple):
    """What every layer needs to know about where the new tokens stand."""

    positions: Tensor  # of the new tokens; the fused kernel takes only each row's last
    columns: Tensor  # the attention mask's column numbers; the fused kernel takes their count
    cos: Tensor
    sin: Tensor


class Ops:
    """Each method's boundary lies where ONNX Runtime's fused kernel has it."""

    def __init__(self, config: Config, rope_type: torch.dtype = torch.float32) -> None:
        self.config = config
        self.rope_type = rope_type
        self.frequencies = config.rope.frequencies(config.head_dim)

    def begin(self, input_ids: Tensor, attention_mask: Tensor, stored_rope: Mapping[str, Weight] | None = None) -> Step:
        positions = self.positions(input_ids, attention_mask)
        cos, sin = rope.tables(positions.unsqueeze(1), self.frequencies, self.config.rope.amplitude)
        return Step(positions, torch.arange(attention_mask.shape[1]), cos.to(self.rope_type), sin.to(self.rope_type))

    def positions(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[batch, new]. The mask counts past and new tokens; a first prompt may be padded on the right."""
        new = input_ids.shape[1]
        return (attention_mask.sum(1, keepdim=True) - new).clamp(min=0) + torch.arange(new)

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        assert isinstance(table, Tensor | Quantized)
        return table[ids].float()

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        assert isinstance(weight, Tensor | Quantized)
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        for rows in row_chunks(weight):
            y[..., rows] = F.linear(x, weight[rows].float())
        return y if bias is None else y.add_(dense(bias))

    def rms_norm(self, x: Tensor, gain: Weight) -> Tensor:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.config.norm_epsilon) * dense(gain)

    def add_rms_norm(self, residual: Tensor, update: Tensor, gain: Weight) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        total = residual + update
        return self.rms_norm(total, gain), total

    def attention(self, qkv: Sequence[Tensor], past: Cache, step: Step, window: int | None) -> tuple[Tensor, Cache]:
        """RoPE, the cache write and causal grouped-query attention. Q, K and V come packed or apart."""
        config = self.config
        parts = self.split(qkv[0], config.qkv_sizes) if len(qkv) == 1 else qkv
        q, k, v = (self.divide_last(part, config.head_dim).transpose(1, 2) for part in parts)
        q, k = rope.rotate(q, step.cos, step.sin), rope.rotate(k, step.cos, step.sin)
        present = Cache(_write(past.key, k, step), _write(past.value, v, step))

        keys, values = (part.index_select(2, step.columns).unsqueeze(2) for part in present)
        scores = (q * config.head_dim**-0.5).unflatten(1, (config.kv_heads, -1)) @ keys.transpose(-1, -2)
        distance = step.positions[:, None, None, :, None] - step.columns
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        attended = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values
        return self.merge_last(attended.flatten(1, 2).transpose(1, 2)), present

    def split(self, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return x.split_with_sizes(sizes, dim=-1)

    def divide_last(self, x: Tensor, size: int) -> Tensor:
        return x.reshape(*x.shape[:-1], -1, size)

    def merge_last(self, x: Tensor) -> Tensor:
        return x.flatten(-2)

    def silu(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def top_indices(self, x: Tensor, count: int) -> Tensor:
        return x.topk(count, sorted=False).indices

    def dot_rows(self, rows: Tensor, x: Tensor) -> Tensor:
        """[..., count, size] and [..., size] to [..., count]."""
        return (rows @ x.unsqueeze(-1)).squeeze(-1)

    def replace_at(self, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        return x.scatter(-1, indices, values)

    def keep_last(self, x: Tensor, count: Tensor) -> Tensor:
        return x[:, -int(count) :]

    def label(self, x: Tensor, name: str) -> Tensor:
        """Name a value, so that the parity gate can find it in the graph."""
        return x


def dense(weight: Weight | None) -> Tensor:
    assert isinstance(weight, Tensor)
    return weight


def _write(past: Tensor, new: Tensor, step: Step) -> Tensor:
    """Write by position, growing the cache only if it is too short: one rule serves both cache modes."""
    shortfall = torch.sym_max(step.columns.shape[0] - past.shape[2], 0)
    return F.pad(past, (0, 0, 0, shortfall)).scatter(2, step.positions[:, None, :, None].expand_as(new), new)
