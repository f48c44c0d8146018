"""The Qwen definition. Qwen2, Qwen3 and Llama are this one block, with optional biases and Q/K norms.

Weights are arguments, so that the same code runs a stage at a time, calibrates, and is exported.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Cache, Ops, Place, Stream
from qwen_export.model.weights import Weight

Weights = Mapping[str, Weight]


class Qwen:
    def __init__(self, config: Config, ops: Ops) -> None:
        self.config, self.ops = config, ops

    def forward(
        self,
        weights: Mapping[str, Weights],
        input_ids: Tensor,
        place: Place,
        keep: Tensor | None,
        past: Sequence[Cache],
    ) -> tuple[Tensor, list[Cache]]:
        """`keep` says how many of the last positions get logits."""
        stream = self.embed(weights["embedding"], input_ids)
        present = []
        for index, cache in enumerate(past):
            is_last = index == self.config.layers - 1
            stream, cache = self.layer(
                weights[f"layers.{index}"], index, stream, place, cache, keep if is_last else None
            )
            present.append(cache)
        return self.head(weights["head"], stream), present

    def embed(self, w: Weights, input_ids: Tensor) -> Stream:
        return Stream(self.ops.label(self.ops.embedding(w["table"], input_ids), "embedding"))

    def layer(
        self, w: Weights, index: int, stream: Stream, place: Place, cache: Cache, keep: Tensor | None = None
    ) -> tuple[Stream, Cache]:
        stream, cache = self.attention(w, index, stream, place, cache, keep)
        return self.feed_forward(w, index, stream), cache

    def attention(
        self, w: Weights, index: int, stream: Stream, place: Place, cache: Cache, keep: Tensor | None
    ) -> tuple[Stream, Cache]:
        ops = self.ops
        qkv, residual = ops.normed_linear(stream, w["attention_norm"], w["qkv"], w.get("qkv_bias"))
        gains = (w["q_norm"], w["k_norm"]) if self.config.qk_norm else None
        attended, cache = ops.normed_attention(qkv, gains, cache, place, index)
        if keep is not None:  # from here on, no position depends on another
            attended, residual = ops.keep_last(attended, keep), ops.keep_last(residual, keep)
        return Stream(residual, ops.linear(attended, w["out"], w.get("out_bias"))), cache

    def feed_forward(self, w: Weights, index: int, stream: Stream) -> Stream:
        ops = self.ops
        hidden, residual = ops.gated_linear(stream, w["mlp_norm"], w["gate_up"], w.get("gate_up_bias"))
        return Stream(residual, ops.label(ops.linear(hidden, w["down"], w.get("down_bias")), f"layers.{index}"))

    def head(self, w: Weights, stream: Stream) -> Tensor:
        return self.ops.logits(self.head_input(w, stream), w["table"], w.get("coarse_table"))

    def head_input(self, w: Weights, stream: Stream) -> Tensor:
        hidden, _ = self.ops.norm(stream, w["norm"])
        return self.ops.linear(hidden, w["gain"]) if "gain" in w else hidden
