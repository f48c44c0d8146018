"""A second forward pass, straight from the checkpoint's tensors.

It shares only the config and RoPE's frequencies with the definition, so a fault in reading, packing or the
definition itself cannot be in both.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.task import answer_ids
from qwen_runtime.format.contract import Task
from qwen_runtime.runners.base import check_finite

_HEAD_ROWS = 4096  # at a time, so that the table is never whole in float32

Routes = dict[str, Tensor]  # by layer: whether each position takes each expert


class SeenImage(NamedTuple):
    start: int
    height: int  # in tokens
    width: int
    rows: Tensor  # [tokens, levels * hidden]


class Original(NamedTuple):
    ids: list[int]
    image: SeenImage | None
    outputs: dict[str, Tensor]  # the embedding and each layer's last addition to the stream, [positions, hidden]
    logits: Tensor
    hidden: Tensor  # after the last norm
    routes: Routes


def run_original(
    checkpoint: Checkpoint,
    ids: list[int],
    image: SeenImage | None = None,
    dtype: torch.dtype = torch.float32,
    routes: Routes | None = None,
) -> Original:
    """With the `routes` of another pass, it takes the same experts, however near a tie was."""
    x, config = checkpoint.read("embed_tokens.weight")[ids].to(dtype), checkpoint.config
    routes = dict(routes or {})
    positions, deep = torch.arange(len(ids))[:, None], []
    if image:
        first, *deep = image.rows.split(config.hidden_size, 1)
        x[image.start : image.start + len(first)] = first
        positions = _positions_around(image, len(ids), config)
    outputs = {"embedding": x}
    for index in range(config.layers):
        x, outputs[f"layers.{index}"] = _layer(checkpoint, index, x, positions, routes)
        if image and index < len(deep):
            x[image.start : image.start + len(image.rows)] += deep[index]
    logits = _head(checkpoint, hidden := _Module(checkpoint, "", dtype).norm(x, "norm"))
    check_finite(logits.numpy())
    return Original(ids, image, outputs, logits, hidden, routes)


def run_original_mtp(checkpoint: Checkpoint, head: Checkpoint, original: Original) -> tuple[Tensor, Tensor]:
    """The head's hidden states and logits, at every position but the last."""
    top = _Module(head, "", torch.float32)
    embedded = top.norm(original.outputs["embedding"][1:], "pre_fc_norm_embedding")
    joined = top.linear(torch.cat([embedded, top.norm(original.hidden[:-1], "pre_fc_norm_hidden")], 1), "fc")
    hidden = top.norm(_layer(head, 0, joined, torch.arange(len(joined))[:, None], {})[0], "norm")
    return hidden, _head(checkpoint, hidden)


def _positions_around(image: SeenImage, length: int, config: Config) -> Tensor:
    """[tokens, pairs]"""
    start, resumed = image.start, image.start + max(image.height, image.width)
    triples = [(at, at, at) for at in range(start)]
    triples += [(start, start + row, start + column) for row in range(image.height) for column in range(image.width)]
    triples += [(at, at, at) for at in range(resumed, resumed + length - len(triples))]
    by_axis = torch.tensor(triples)
    positions = by_axis[:, :1].repeat(1, config.rotary_dim // 2)
    for axis in (1, 2):
        positions[:, axis : 3 * config.rope.sections[axis] : 3] = by_axis[:, axis, None]
    return positions


def _layer(checkpoint: Checkpoint, index: int, x: Tensor, positions: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
    """The stream after it, and its last addition to that."""
    layer, config = _Module(checkpoint, f"layers.{index}.", x.dtype), checkpoint.config
    normed, net = layer.norm(x, "input_layernorm"), config.delta_net_at(index)
    x = x + (_delta_net(layer, normed, net) if net else _attention(layer, normed, positions, config.windows[index]))
    normed, experts = layer.norm(x, "post_attention_layernorm"), config.experts_at(index)
    update = _experts(layer, normed, experts, routes) if experts else _mlp(layer, normed, "mlp")
    return x + update, update


def _head(checkpoint: Checkpoint, x: Tensor) -> Tensor:
    config = checkpoint.config
    if config.task == Task.EMBED:
        return x
    if config.task == Task.RERANK:
        is_classifier = "score.weight" in checkpoint.entries
        rows = (
            checkpoint.read("score.weight")
            if is_classifier
            else checkpoint.read("lm_head.weight")[answer_ids(checkpoint.folders)]
        )
        logits = F.linear(x, rows.to(x.dtype))
        return logits if len(rows) == 1 else logits.diff()
    return torch.cat([F.linear(x, rows.to(x.dtype)) for rows in checkpoint.read("lm_head.weight").split(_HEAD_ROWS)], 1)


class _Module:
    def __init__(self, checkpoint: Checkpoint, prefix: str, dtype: torch.dtype) -> None:
        self.config, self.prefix, self._checkpoint, self._dtype = checkpoint.config, prefix, checkpoint, dtype

    def linear(self, x: Tensor, name: str, biased: bool = False) -> Tensor:
        return F.linear(x, self.read(f"{name}.weight"), self.read(f"{name}.bias") if biased else None)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(
            x, [x.shape[-1]], self.read(f"{name}.weight") + self.config.offset_norms, self.config.norm_epsilon
        )

    def read(self, name: str) -> Tensor:
        return self._checkpoint.read(self.prefix + name).to(self._dtype)


def _attention(layer: _Module, x: Tensor, positions: Tensor, window: int | None) -> Tensor:
    config, length = layer.config, len(x)
    q, k, v = (
        layer.linear(x, f"self_attn.{name}_proj", config.qkv_bias).reshape(length, -1, config.head_dim).transpose(0, 1)
        for name in "qkv"
    )
    q, gate = (q[0::2], q[1::2].sigmoid()) if config.gated_attention else (q, 1)
    if config.qk_norm:
        q, k = layer.norm(q, "self_attn.q_norm"), layer.norm(k, "self_attn.k_norm")
    # In float32 for every dtype, as in transformers: a model was trained on those angles.
    angles = (positions * config.rope.frequencies(config.rotary_dim)).to(x.dtype)
    turns = torch.polar(torch.full_like(angles, config.rope.amplitude), angles)

    def turned(heads: Tensor) -> Tensor:
        # The turned part's halves are real and imaginary. The order of channels is nothing to a dot product.
        pairs = torch.complex(*heads[..., : config.rotary_dim].chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag, heads[..., config.rotary_dim :]], -1)

    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - min(window or length, length))
    attended = F.scaled_dot_product_attention(turned(q), turned(k), v, visible, enable_gqa=True) * gate
    return layer.linear(attended.transpose(0, 1).flatten(1), "self_attn.o_proj", config.out_bias)


def _delta_net(layer: _Module, x: Tensor, net: DeltaNet) -> Tensor:
    length, group = len(x), net.value_heads // net.key_heads
    if layer.config.family == "qwen3_next":
        both, small = (
            layer.linear(x, f"linear_attn.in_proj_{name}").reshape(length, net.key_heads, -1) for name in ("qkvz", "ba")
        )
        parts = [*both.split([net.key_dim] * 2 + [group * net.value_dim] * 2, -1), *small.chunk(2, -1)]
        *inputs, z, b, a = (part.flatten(1) for part in parts)
    else:
        *inputs, z, b, a = (layer.linear(x, f"linear_attn.in_proj_{name}") for name in ("qkv", "z", "b", "a"))
    windows = F.pad(torch.cat(inputs, 1), (0, 0, net.kernel - 1, 0)).unfold(0, net.kernel, 1)
    q, k, v = F.silu((windows * layer.read("linear_attn.conv1d.weight")[:, 0]).sum(-1)).split(net.qkv_sizes, 1)
    q, k = (
        F.rms_norm(part.reshape(length, -1, net.key_dim), [net.key_dim], eps=1e-6 / net.key_dim).repeat_interleave(
            group, 1
        )
        / net.key_dim**0.5
        for part in (q, k)
    )
    kept = torch.exp(-layer.read("linear_attn.A_log").exp() * F.softplus(a + layer.read("linear_attn.dt_bias")))
    state, read = x.new_zeros(net.state_shapes[1]), []
    for t, value in enumerate(v.reshape(length, -1, net.value_dim)):
        state *= kept[t, :, None, None]
        missed = value - torch.einsum("hk,hkv->hv", k[t], state)
        state += torch.einsum("hk,hv->hkv", k[t], missed * b[t, :, None].sigmoid())
        read.append(torch.einsum("hk,hkv->hv", q[t], state) / net.key_dim**0.5)
    normed = F.rms_norm(
        torch.stack(read), [net.value_dim], layer.read("linear_attn.norm.weight"), layer.config.norm_epsilon
    )
    return layer.linear(normed.flatten(1) * F.silu(z), "linear_attn.out_proj")


def _mlp(layer: _Module, x: Tensor, name: str) -> Tensor:
    biased = layer.config.mlp_bias
    inner = F.silu(layer.linear(x, f"{name}.gate_proj", biased)) * layer.linear(x, f"{name}.up_proj", biased)
    return layer.linear(inner, f"{name}.down_proj", biased)


def _experts(layer: _Module, x: Tensor, experts: Experts, routes: Routes) -> Tensor:
    chances = layer.linear(x, "mlp.gate").softmax(-1)
    chosen = routes.setdefault(layer.prefix, chances.argsort(descending=True).argsort() < experts.active)
    shares = chances.where(chosen, 0)
    shares /= shares.sum(-1, keepdim=True) if experts.normalized else 1
    total = torch.zeros_like(x)
    for number, own in enumerate(shares.T):
        if (taken := own > 0).any():
            total[taken] += own[taken, None] * _mlp(layer, x[taken], f"mlp.experts.{number}")
    if experts.shared_size:
        total += layer.linear(x, "mlp.shared_expert_gate").sigmoid() * _mlp(layer, x, "mlp.shared_expert")
    return total
