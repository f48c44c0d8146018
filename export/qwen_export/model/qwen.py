"""The Qwen definition. Qwen2, Qwen3 and Llama are this one block, with optional biases and Q/K norms.

Weights are arguments, so that the same code runs a stage at a time, calibrates, and is exported.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qwen_export.model.ops.base import Cache, Ops, Step
from qwen_export.model.weights import Weight
from qwen_export.read.config import Config

Weights = Mapping[str, Weight]

RESCORED_TOKENS = 64


class Stream(NamedTuple):
    """The residual stream, with its latest addition left pending so that it fuses with the next norm."""

    residual: Tensor
    update: Tensor | None = None


class Qwen:
    def __init__(self, config: Config, ops: Ops) -> None:
        self.config, self.ops = config, ops

    def forward(
        self,
        weights: Mapping[str, Weights],
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: Tensor | None,
        past: Sequence[Cache],
    ) -> tuple[Tensor, list[Cache]]:
        step = self.ops.begin(input_ids, attention_mask, weights.get("rope"))
        stream = self.embed(weights["embedding"], input_ids)
        present = []
        for index, cache in enumerate(past):
            keep = logits_to_keep if index == self.config.layers - 1 else None
            stream, cache = self.layer(weights[f"layers.{index}"], index, stream, step, cache, keep)
            present.append(cache)
        return self.head(weights["head"], stream), present

    def embed(self, w: Weights, input_ids: Tensor) -> Stream:
        return Stream(self.ops.label(self.ops.embedding(w["table"], input_ids), "embedding"))

    def layer(
        self, w: Weights, index: int, stream: Stream, step: Step, cache: Cache, keep: Tensor | None = None
    ) -> tuple[Stream, Cache]:
        ops = self.ops
        hidden, residual = self._norm(stream, w["attention_norm"])
        qkv = [ops.linear(hidden, w["qkv"], w.get("qkv_bias"))]
        if self.config.qk_norm:
            q, k, v = ops.split(qkv[0], self.config.qkv_sizes)
            qkv = [self._norm_heads(q, w["q_norm"]), self._norm_heads(k, w["k_norm"]), v]
        attended, cache = ops.attention(qkv, cache, step, self.config.windows[index])
        if keep is not None:  # from here on, no position depends on another
            attended, residual = ops.keep_last(attended, keep), ops.keep_last(residual, keep)
        update = ops.linear(attended, w["out"], w.get("out_bias"))

        hidden, residual = ops.add_rms_norm(residual, update, w["mlp_norm"])
        gate, up = ops.split(
            ops.linear(hidden, w["gate_up"], w.get("gate_up_bias")), [self.config.intermediate_size] * 2
        )
        update = ops.linear(ops.silu(gate) * up, w["down"], w.get("down_bias"))
        return Stream(residual, ops.label(update, f"layers.{index}")), cache

    def head(self, w: Weights, stream: Stream) -> Tensor:
        ops, hidden = self.ops, self.head_input(w, stream)
        if "coarse_table" not in w:
            return ops.linear(hidden, w["table"]).float()
        # A 4-bit table is half the reading. It picks the likely tokens, and the fine table gives their logits.
        coarse = ops.linear(hidden, w["coarse_table"])
        likely = ops.top_indices(coarse, min(RESCORED_TOKENS, self.config.vocab_size))
        return ops.replace_at(coarse, likely, ops.dot_rows(ops.embedding(w["table"], likely), hidden))

    def head_input(self, w: Weights, stream: Stream) -> Tensor:
        hidden = self._norm(stream, w["norm"])[0]
        return self.ops.linear(hidden, w["gain"]) if "gain" in w else hidden

    def _norm(self, stream: Stream, gain: Weight) -> tuple[Tensor, Tensor]:
        if stream.update is None:
            return self.ops.rms_norm(stream.residual, gain), stream.residual
        return self.ops.add_rms_norm(stream.residual, stream.update, gain)

    def _norm_heads(self, heads: Tensor, gain: Weight) -> Tensor:
        return self.ops.merge_last(self.ops.rms_norm(self.ops.divide_last(heads, self.config.head_dim), gain))
