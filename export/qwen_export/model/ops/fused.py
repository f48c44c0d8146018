"""ONNX Runtime's fused operators, emitted directly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.attention import Cache
from qwen_export.model.config import DeltaNet, Experts
from qwen_export.model.ops.base import BatchPlace, Images, Place, Weights, dense
from qwen_export.model.ops.portable import PortableOps, node, nodes
from qwen_export.model.weights import Packed, Weight

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level; x86 is fast at no other


@dataclass(frozen=True)
class _KernelPlace(BatchPlace):
    last_positions: Tensor  # [batch]
    total_length: Tensor  # the attention mask's width
    rope_rows: Tensor | None = None  # [batch, new], if cos and sin have a row for each new token and not each position


class FusedOps(PortableOps):
    def place(
        self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor | None = None, stored_rope: Weights | None = None
    ) -> Place:
        last_positions, width = self._lengths(attention_mask)
        if stored_rope is None:
            cos, sin = self._rope_for_step(input_ids, attention_mask)
        else:
            cos, sin = dense(stored_rope["cos_table"]), dense(stored_rope["sin_table"])
        return _KernelPlace(cos, sin, keep, last_positions, width)

    def place_with_images(
        self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor | None, images: Images
    ) -> Place:
        """The attention kernel knows one angle for each position, so RoPE comes before it."""
        cos, sin = self.image_rope(self.positions(input_ids, attention_mask), images)
        rows = torch.arange(cos.shape[0]).reshape(input_ids.shape)
        return _KernelPlace(cos, sin, keep, *self._lengths(attention_mask), rows, images=images)

    def _lengths(self, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        last_positions = (attention_mask.sum(1) - 1).to(torch.int32)
        return last_positions, node("Shape", [attention_mask], (2,), torch.int64)[1].to(torch.int32)

    def _turned(self, x: Tensor, rows: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        sizes: dict[str, Any] = {"num_heads": heads, "rotary_embedding_dim": 2 * cos.shape[1]}
        return node("com.microsoft::RotaryEmbedding", [x, rows, cos, sin], x.shape, x.dtype, **sizes)

    def unmasked_attention(self, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        q, k, v = self.split(qkv, [qkv.shape[-1] // 3] * 3)
        q, k = (self._turned(part, self.integers(0), cos, sin, heads) for part in (q, k))
        return node("com.microsoft::MultiHeadAttention", [q, k, v], q.shape, q.dtype, num_heads=heads)

    def _rope_for_step(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel wants tables as long as the sequence, but reads only the new rows: fill just those."""
        positions = self.positions(input_ids, attention_mask).flatten()
        cos, sin = rope.tables(positions, self.frequencies, self.config.rope.amplitude)
        blank = torch.zeros(attention_mask.shape[1], self.config.rotary_dim // 2)
        cos, sin = (
            node("ScatterND", [blank, positions.unsqueeze(1), rows], blank.shape, blank.dtype) for rows in (cos, sin)
        )
        return cos, sin

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        # No fused operator reads a batch or length from torch. Telling it 1 and 1 halves the time of tracing.
        leading = (1, 1, *ids.shape[2:])
        if not isinstance(table, Packed):
            table = dense(table)
            return node("Gather", [table, ids], (*leading, table.shape[1]), table.dtype)
        # Reads MatMulNBits' layout, so that a tied table is stored once.
        blocks = node(
            "com.microsoft::GatherBlockQuantized",
            [table.codes, ids, table.scales.unsqueeze(-1), dense(table.zeros).unsqueeze(-1)],
            (*leading, *table.codes.shape[1:]),
            table.scales.dtype,
            bits=table.bits,
            block_size=table.block,
            gather_axis=0,
            quantize_axis=2,
        )
        return self.merge_last(blocks)

    def multiply(self, x: Tensor, weight: Weight) -> Tensor:
        if not isinstance(weight, Packed):
            return super().multiply(x, weight)
        rows, columns = weight.shape
        return node(
            "com.microsoft::MatMulNBits",
            [x, weight.codes, weight.scales, *([] if weight.zeros is None else [weight.zeros])],
            (*x.shape[:-1], rows),
            x.dtype,
            N=rows,
            K=columns,
            bits=weight.bits,
            block_size=weight.block,
            accuracy_level=_INT8_ACTIVATIONS if x.dtype == torch.float32 else 0,
        )

    def rms_norm(self, x: Tensor, gain: Weight) -> Tensor:
        epsilon = self.config.norm_epsilon
        return node("SimplifiedLayerNormalization", [x, dense(gain)], x.shape, x.dtype, axis=-1, epsilon=epsilon)

    def add_rms_norm(self, residual: Tensor, update: Tensor, gain: Weight) -> tuple[Tensor, Tensor]:
        whole, statistic = (residual.shape, residual.dtype), ((*residual.shape[:-1], 1), torch.float32)
        normed, _, _, total = nodes(
            "com.microsoft::SkipSimplifiedLayerNormalization",
            [residual, update, dense(gain)],
            [whole, statistic, statistic, whole],
            epsilon=self.config.norm_epsilon,
        )
        return normed, total

    def attention(self, qkv: Sequence[Tensor], past: Cache, place: Place, window: int | None) -> tuple[Tensor, Cache]:
        assert isinstance(place, _KernelPlace)
        config, dtype = self.config, past.key.dtype
        cache = ((1, config.kv_heads, 1, config.head_dim), dtype)
        tables = [place.cos, place.sin]
        if place.rope_rows is not None:
            q, k, v = qkv  # apart, since every family with images norms its heads
            q, k = (
                self._turned(part, place.rope_rows, place.cos, place.sin, part.shape[-1] // config.head_dim)
                for part in (q, k)
            )
            qkv, tables = [q, k, v], []
        attended, key, value = nodes(
            "com.microsoft::GroupQueryAttention",
            [*qkv, *[None] * (3 - len(qkv)), *past, place.last_positions, place.total_length, *tables],
            [((1, 1, config.qkv_sizes[0]), dtype), cache, cache],
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            scale=config.head_dim**-0.5,
            do_rotary=int(bool(tables)),
            rotary_interleaved=0,
            local_window_size=window or -1,
        )
        return attended, Cache(key, value)

    def convolve(self, x: Tensor, taps: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        across = x.transpose(1, 2)
        outputs = [(across.shape, x.dtype), (past.shape, past.dtype)]
        y, present = nodes("com.microsoft::CausalConvWithState", [across, taps, None, past], outputs, activation="silu")
        return y.transpose(1, 2), present

    def recur(
        self, net: DeltaNet, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = map(self.merge_last, (q, k, v))
        heads, state = nodes(
            "com.microsoft::LinearAttention",
            [q, k, v, state, decay, strength],
            [(v.shape, v.dtype), (state.shape, state.dtype)],
            q_num_heads=net.key_heads,
            kv_num_heads=net.value_heads,
            scale=net.key_dim**-0.5,
            update_rule="gated_delta",
        )
        return self.divide_last(heads, net.value_dim), state

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        first, second = w["experts.gate_up"], w["experts.down"]
        flat = node("Reshape", [scores, self.integers(-1, experts.count)], (1, experts.count), scores.dtype)
        settings: dict[str, Any] = {"k": experts.active, "activation_type": "swiglu", "swiglu_fusion": 1}
        settings |= {"activation_alpha": 1.0, "activation_beta": 0.0, "normalize_routing_weights": 1}
        if isinstance(first, Packed) and isinstance(second, Packed):
            inputs = [x, flat, first.codes, first.scales, None, second.codes, second.scales]
            inputs += [] if first.zeros is second.zeros is None else [None] * 4 + [first.zeros, second.zeros]
            settings |= {"expert_weight_bits": first.bits, "block_size": first.block}
            y = node("com.microsoft::QMoE", inputs, x.shape, x.dtype, **settings)
        else:
            y = node("com.microsoft::MoE", [x, flat, dense(first), None, dense(second)], x.shape, x.dtype, **settings)
        if experts.normalized:
            return y
        # QMoE normalizes whatever it is told, so that is undone here.
        shares, _ = self.top(scores.float().softmax(-1), experts.active)  # TopK takes no bf16
        return y * shares.sum(-1, keepdim=True).to(y.dtype)

    def silu(self, x: Tensor) -> Tensor:
        return node("com.microsoft::QuickGelu", [x], x.shape, x.dtype, alpha=1.0)
