"""The Qwen definition. A layer is a mixer, attention or DeltaNet, and a feed-forward, dense or of experts.

Weights are arguments, so that the same code runs a stage at a time, calibrates, and is exported. The mixers'
arithmetic is in attention.py and delta_rule.py.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Images, Ops, Past, Place, Residual, Weights


class Qwen:
    def __init__(self, config: Config, ops: Ops) -> None:
        self.config, self.ops = config, ops

    def forward(
        self, weights: Mapping[str, Weights], input_ids: Tensor, place: Place, past: Sequence[Past]
    ) -> tuple[Tensor, list[Past]]:
        stream, present = self.layers(weights, input_ids, place, past, trim=True)
        return self.head(weights["head"], stream), present

    def layers(
        self, weights: Mapping[str, Weights], input_ids: Tensor, place: Place, past: Sequence[Past], trim: bool
    ) -> tuple[Residual, list[Past]]:
        stream = self.embed(weights["embedding"], input_ids, place.images)
        present = []
        for index, cache in enumerate(past):
            is_last = index == self.config.layers - 1
            stream, cache = self.layer(weights[f"layers.{index}"], index, stream, place, cache, trim and is_last)
            present.append(cache)
        return stream, present

    def embed(self, w: Weights, input_ids: Tensor, images: Images | None = None) -> Residual:
        rows = self.ops.embedding(w["table"], input_ids)
        return Residual(self.ops.label(self.ops.put_rows(rows, images, 0) if images else rows, "embedding"))

    def layer(
        self, w: Weights, index: int, stream: Residual, place: Place, past: Past, trim: bool = False
    ) -> tuple[Residual, Past]:
        """With `trim`, only the positions that get logits come out."""
        ops, mixer = self.ops, self.delta_net if self.config.delta_net_at(index) else self.attention
        if place.images and self.config.vision and 0 < index < self.config.vision.levels:
            stream = Residual(ops.put_rows(stream.residual, place.images, index), stream.update)
        mixed, residual, present = mixer(w, index, stream, place, past)
        if trim:  # from here on, no position depends on another
            mixed, residual = ops.keep_last(mixed, place), ops.keep_last(residual, place)
        stream = Residual(residual, ops.linear(mixed, w["out"], w.get("out_bias")))
        experts = self.config.experts_at(index)
        update, residual = ops.mixture(experts, stream, w) if experts else self.feed_forward(w, stream)
        return Residual(residual, ops.label(update, f"layers.{index}")), present

    def attention(
        self, w: Weights, index: int, stream: Residual, place: Place, past: Past
    ) -> tuple[Tensor, Tensor, Past]:
        qkv, residual = self.ops.normed_linear(stream, w["attention_norm"], w["qkv"], w.get("qkv_bias"))
        gains = (w["q_norm"], w["k_norm"]) if self.config.qk_norm else None
        attended, cache = self.ops.normed_attention(qkv, gains, past, place, index)
        return attended, residual, cache

    def delta_net(
        self, w: Weights, index: int, stream: Residual, place: Place, past: Past
    ) -> tuple[Tensor, Tensor, Past]:
        assert self.config.delta_net
        mixed, residual = self.ops.normed_linear(stream, w["attention_norm"], w["mixed"], None)
        recalled, state = self.ops.delta_net(self.config.delta_net, mixed, w, past, place, index)
        return recalled, residual, state

    def feed_forward(self, w: Weights, stream: Residual) -> tuple[Tensor, Tensor]:
        hidden, residual = self.ops.gated_linear(stream, w["mlp_norm"], w["gate_up"], w.get("gate_up_bias"))
        return self.ops.linear(hidden, w["down"], w.get("down_bias")), residual

    def head(self, w: Weights, stream: Residual) -> Tensor:
        """A generator's logits, a reranker's one logit, or an embedder's last hidden state."""
        hidden = self.head_input(w, stream)
        if "table" in w:
            return self.ops.logits(hidden, w["table"], w.get("coarse_table"))
        return self.ops.score(hidden, w["score"]) if "score" in w else self.ops.widened(hidden)

    def head_input(self, w: Weights, stream: Residual) -> Tensor:
        hidden, _ = self.ops.norm(stream, w["norm"])
        return self.ops.linear(hidden, w["gain"]) if "gain" in w else hidden
