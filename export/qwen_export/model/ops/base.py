"""Plain-torch operators: the eager reference, and the base of every exported form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.attention import Cache, attend
from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.delta_rule import delta_rule
from qwen_export.model.table import expert_prefix
from qwen_export.model.weights import Quantized, Weight, row_chunks

RESCORED_TOKENS = 64
LAYER_NORM_EPSILON = 1e-6  # in a vision tower
UNIT_EPSILON = 1e-6  # in the length of a DeltaNet query or key

Weights = Mapping[str, Weight]


class Residual(NamedTuple):
    """The residual stream, with its latest addition left pending so that it fuses with the next norm."""

    residual: Tensor
    update: Tensor | None = None


class State(NamedTuple):
    conv: Tensor  # [batch, channels, kernel - 1]: the convolution's latest inputs
    recurrent: Tensor  # [batch, value heads, key size, value size]


Past = tuple[Tensor, ...]  # what a layer keeps between steps: a Cache or a State, or for the native operators a pool


def blank_past(config: Config, layer: int, batch: int, length: int = 0, dtype: torch.dtype = torch.float32) -> Past:
    if net := config.delta_net_at(layer):
        return State(*(torch.zeros(batch, *shape) for shape in net.state_shapes))
    return Cache(*(torch.zeros(batch, config.kv_heads, length, config.head_dim, dtype=dtype) for _ in Cache._fields))


class Images(NamedTuple):
    """Over the new tokens of all sequences, end to end."""

    offsets: Tensor  # [tokens or 1, 3]: time, row and column, less the place in the cache
    rows: Tensor  # [image tokens, levels * hidden]
    places: Tensor  # [image tokens]


@dataclass(frozen=True)
class Place:
    """Where the new tokens stand. Each form of attention adds what it needs to know."""

    cos: Tensor
    sin: Tensor
    images: Images | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class BatchPlace(Place):
    keep: Tensor | None  # how many of each row's last positions get logits; None for all


@dataclass(frozen=True)
class MaskedPlace(BatchPlace):
    positions: Tensor  # [batch, new]
    columns: Tensor  # the attention mask's column numbers


class Ops:
    """The first methods are fused operators, made of the later ones, whose boundaries are those of stock kernels."""

    def __init__(self, config: Config, rope_type: torch.dtype = torch.float32) -> None:
        self.config = config
        self.rope_type = rope_type
        self.frequencies = config.rope.frequencies(config.rotary_dim)

    def norm(self, stream: Residual, gain: Weight) -> tuple[Tensor, Tensor]:
        """The stream's norm, and the stream with its update added."""
        if stream.update is None:
            return self.rms_norm(stream.residual, gain), stream.residual
        return self.add_rms_norm(stream.residual, stream.update, gain)

    def normed_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.norm(stream, gain)
        return self.linear(hidden, weight, bias), residual

    def gated_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        """The first half of the outputs gates the second."""
        both, residual = self.normed_linear(stream, gain, weight, bias)
        return self.gate_halves(both), residual

    def normed_attention(
        self, qkv: Tensor, gains: tuple[Weight, Weight] | None, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        """`gains` are those of the norms on each query head and key head, if the model has them."""
        assert isinstance(past, Cache)
        config, parts, gates = self.config, [qkv], []
        if gains is not None:
            gate_sizes = config.qkv_sizes[:1] if config.gated_attention else []
            q, k, v, *gates = self.split(qkv, config.qkv_sizes + gate_sizes)
            parts = [self._norm_heads(q, gains[0]), self._norm_heads(k, gains[1]), v]
        attended, present = self.attention(parts, past, place, config.windows[layer])
        return attended * gates[0].sigmoid() if gates else attended, present

    def delta_net(
        self, net: DeltaNet, mixed: Tensor, w: Weights, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        assert isinstance(past, State)
        qkv, gate, strength, step = self.split(mixed, net.mixed_sizes)
        qkv, conv = self.convolve(qkv, dense(w["conv"]).float(), past.conv)
        q, k, v = self.split(qkv, net.qkv_sizes)
        q, k = (self._to_unit_length(self.divide_last(part, net.key_dim)) for part in (q, k))
        decay = dense(w["decay_rate"]) * F.softplus(step + dense(w["step_bias"]))
        heads, recurrent = self.recur(
            net, q, k, self.divide_last(v, net.value_dim), decay, strength.sigmoid(), past.recurrent
        )
        return self.merge_last(self.rms_norm(heads, w["delta_norm"])) * self.silu(gate), State(conv, recurrent)

    def mixture(self, experts: Experts, stream: Residual, w: Weights) -> tuple[Tensor, Tensor]:
        """The experts' update to the stream, and the stream."""
        hidden, residual = self.norm(stream, w["mlp_norm"])
        update = self.routed(experts, hidden, self.linear(hidden, w["router"]), w)
        if experts.shared_size:
            shared = self.linear(self.gate_halves(self.linear(hidden, w["gate_up"])), w["down"])
            update = update + shared * self.linear(hidden, w["shared_gate"]).sigmoid()
        return update, residual

    def logits(self, hidden: Tensor, table: Weight, coarse_table: Weight | None) -> Tensor:
        if coarse_table is None:
            return self.linear(hidden, table).float()
        # A 4-bit table is half the reading. It picks the likely tokens, and the fine table gives their logits.
        coarse = self.linear(hidden, coarse_table)
        likely = self.top_indices(coarse, min(RESCORED_TOKENS, self.config.vocab_size))
        return self.replace_at(coarse, likely, self.dot_rows(self.embedding(table, likely), hidden))

    def score(self, hidden: Tensor, vector: Weight) -> Tensor:
        return (hidden.float() * dense(vector).float()).sum(-1, keepdim=True)

    def widened(self, x: Tensor) -> Tensor:
        return x.float()

    def _norm_heads(self, heads: Tensor, gain: Weight) -> Tensor:
        return self.merge_last(self.rms_norm(self.divide_last(heads, self.config.head_dim), gain))

    def _to_unit_length(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + UNIT_EPSILON)

    def gate_halves(self, both: Tensor) -> Tensor:
        gate, up = self.split(both, [both.shape[-1] // 2] * 2)
        return self.silu(gate) * up

    def convolve(self, x: Tensor, taps: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel with its own latest values, then SiLU. Also returns the next past."""
        history = torch.cat([past, x.transpose(1, 2)], 2)
        return self.silu(F.conv1d(history, taps, groups=len(taps)).transpose(1, 2)), history[:, :, 1 - taps.shape[-1] :]

    def recur(
        self, net: DeltaNet, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gated delta rule. All but the state are [batch, new, heads, ...]."""
        q, k = (part.repeat_interleave(net.value_heads // net.key_heads, 2) for part in (q * net.key_dim**-0.5, k))
        q, k, v, decay, strength = (part.transpose(1, 2) for part in (q, k, v, decay, strength))
        heads, state = delta_rule(q, k, v, decay, strength, state)
        return heads.transpose(1, 2), state

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        """The sum of each token's best-scored experts, by their shares."""
        shares, chosen = scores.softmax(-1).topk(experts.active)
        shares = shares / shares.sum(-1, keepdim=True) if experts.normalized else shares
        total = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            *tokens, rank = (chosen == number).nonzero().unbind(1)
            inner = self.gate_halves(self.linear(x[*tokens], w[expert_prefix(number) + "gate_up"]))
            total[*tokens] += self.linear(inner, w[expert_prefix(number) + "down"]) * shares[*tokens, rank, None]
        return total

    def place(
        self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor | None = None, stored_rope: Weights | None = None
    ) -> Place:
        positions = self.positions(input_ids, attention_mask)
        cos, sin = rope.tables(positions.unsqueeze(1), self.frequencies, self.config.rope.amplitude)
        columns = torch.arange(attention_mask.shape[1])
        return MaskedPlace(cos.to(self.rope_type), sin.to(self.rope_type), keep, positions, columns)

    def place_with_images(
        self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor | None, images: Images
    ) -> Place:
        positions = self.positions(input_ids, attention_mask)
        cos, sin = (
            table.reshape(positions.shape[0], 1, positions.shape[1], table.shape[-1])
            for table in self.image_rope(positions, images)
        )
        return MaskedPlace(cos, sin, keep, positions, torch.arange(attention_mask.shape[1]), images=images)

    def image_rope(self, positions: Tensor, images: Images) -> tuple[Tensor, Tensor]:
        """[tokens, pairs]"""
        axes = torch.tensor(self.config.rope.axes(len(self.frequencies)))
        by_pair = self.shifted(positions.reshape(-1, 1), images.offsets).index_select(1, axes)
        return rope.pair_tables(by_pair, self.frequencies, self.config.rope.amplitude)

    def shifted(self, positions: Tensor, offsets: Tensor) -> Tensor:
        return positions + offsets

    def put_rows(self, x: Tensor, images: Images, level: int) -> Tensor:
        """The first level takes the place of the pads' embeddings, and later ones are added."""
        rows = images.rows.unflatten(1, (-1, x.shape[-1]))[:, level]
        return x.flatten(0, 1).index_put((images.places,), rows, accumulate=level > 0).reshape(x.shape)

    def layer_norm(self, x: Tensor, gain: Weight, bias: Weight) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], dense(gain).float(), dense(bias).float(), LAYER_NORM_EPSILON)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        return F.gelu(x, approximate=approximate)

    def unmasked_attention(self, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        """Among all of [1, tokens, Q K V], with RoPE from [tokens, pairs]."""
        width = qkv.shape[-1] // 3
        q, k, v = (self.divide_last(part, width // heads).transpose(1, 2) for part in self.split(qkv, [width] * 3))
        scores = rope.rotate(q * (width // heads) ** -0.5, cos, sin) @ rope.rotate(k, cos, sin).transpose(2, 3)
        return self.merge_last((scores.softmax(-1) @ v).transpose(1, 2))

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

    def attention(self, qkv: Sequence[Tensor], past: Cache, place: Place, window: int | None) -> tuple[Tensor, Cache]:
        """RoPE, the cache write and causal grouped-query attention. Q, K and V come packed or apart."""
        assert isinstance(place, MaskedPlace)
        q, k, v = self.heads(qkv)
        attended, present = attend(
            q, k, v, past, positions=place.positions, columns=place.columns, cos=place.cos, sin=place.sin, window=window
        )
        return self.merge_last(attended.transpose(1, 2)), present

    def heads(self, qkv: Sequence[Tensor]) -> list[Tensor]:
        """Q, K and V, each [batch, heads, new, head_dim]."""
        parts = self.split(qkv[0], self.config.qkv_sizes) if len(qkv) == 1 else qkv
        return [self.divide_last(part, self.config.head_dim).transpose(1, 2) for part in parts]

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

    def keep_last(self, x: Tensor, place: Place) -> Tensor:
        """The positions that get logits."""
        assert isinstance(place, BatchPlace)
        return x if place.keep is None else x[:, -int(place.keep) :]

    def label(self, x: Tensor, name: str) -> Tensor:
        """Name a value, so that the parity gate can find it in the graph."""
        return x


def dense(weight: Weight | None) -> Tensor:
    assert isinstance(weight, Tensor)
    return weight
