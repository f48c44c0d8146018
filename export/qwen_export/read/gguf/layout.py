"""Undo what llama.cpp's converter does to the tensors: it renames, stacks, fuses, reorders and shifts them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet
from qwen_export.read.gguf.file import Stored
from qwen_export.read.gguf.weights import FLOATS, Weights
from qwen_export.read.tensors import Header
from qwen_runtime.errors import InputError

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "cls.output": "score"}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",  # as the first converter for Qwen3-Next left it
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OF_THE_MTP_HEAD = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
_OF_THE_MTP_HEAD |= {"shared_head_norm": "norm"}
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)


def headers_of(tensors: dict[str, Stored], config: Config) -> dict[str, Header]:
    """Under the checkpoint's names. One that is not known keeps its own, so that it is refused."""
    named: dict[str, Weights] = {}
    for key, stored in tensors.items():
        for name, piece in _unfused(key, stored, config):
            if name in named:
                raise InputError(f"{stored.file}: has {name} twice, and once as {key}")
            dtype = piece.kind.name if piece.kind.name in FLOATS else "F32"
            named[name] = _restored(name, Weights(piece.file, key, piece.shape, dtype, None, (piece,)), config)
    if config.family == "qwen3_next" and config.delta_net:
        for name in [name for name in named if name.endswith("in_proj_qkv.weight")]:
            if (gate := name.replace("_qkv.", "_z.")) in named:
                named[name.replace("_qkv.", "_qkvz.")] = _by_key_head(
                    named.pop(name), named.pop(gate), config.delta_net
                )
    return dict(named)


def _unfused(key: str, stored: Stored, config: Config) -> Iterator[tuple[str, Stored]]:
    found = _NAME.fullmatch(key)
    assert found is not None
    stem, ending = found[2], "" if found[2] in ("ssm_a", "ssm_dt") else found[3] or ""
    if len(stored.shape) < 2 and stored.kind.name not in FLOATS:
        raise InputError(f"{stored.file}: {key} is a vector of the type {stored.kind.name}; the file is damaged")
    if found[1] is None:
        yield _OUTSIDE.get(stem, stem) + ending, stored
        return
    layer, (q, k, v) = int(found[1]), config.qkv_sizes
    place = f"model.layers.{layer}." if layer < config.layers else f"mtp.layers.{layer - config.layers}."
    fused = {"attn_qkv": {"attn_q": 2 * q if config.gated_attention else q, "attn_k": k, "attn_v": v}}
    if net := config.delta_net_at(layer):
        qkv, z, b, a = net.mixed_sizes
        fused = {"attn_qkv_gate": {"attn_qkv": qkv, "attn_gate": z}, "ssm_beta_alpha": {"ssm_beta": b, "ssm_alpha": a}}
    if stem in fused:
        parts = {_IN_A_LAYER[name]: rows for name, rows in fused[stem].items()}
    elif (stack := re.fullmatch("ffn_(gate|up|down|gate_up)_exps", stem)) and (experts := config.experts):
        rows = config.hidden_size if stack[1] == "down" else experts.size
        parts = {f"mlp.experts.{n}.{kind}_proj": rows for n in range(experts.count) for kind in stack[1].split("_")}
    else:
        own = _OF_THE_MTP_HEAD.get(stem.removeprefix("nextn."))
        yield (f"mtp.{own}" if own else place + _IN_A_LAYER.get(stem, stem)) + ending, stored
        return
    _check_size(stored.rows, sum(parts.values()), f"{stored.file}: {key}")
    first = 0
    for name, rows in parts.items():
        yield place + name + ending, stored.take(first, rows)
        first += rows


def _restored(name: str, weights: Weights, config: Config) -> Weights:
    if name == "score.weight":  # it has yes first
        return _reordered(weights, torch.tensor([1, 0]))
    if config.family == "llama" and (found := re.search(r"\.([qk])_proj\.", name)):
        # It makes neighbours of the two channels that RoPE turns together.
        heads = config.heads if found[1] == "q" else config.kv_heads
        return _reordered(weights, _swapped(weights, 0, heads, config.head_dim // 2, 2, 1))
    if name.endswith("shared_expert_gate.weight"):
        return replace(weights, shape=(1, *weights.shape)[-2:])
    if config.delta_net and ".linear_attn." in name:
        return _of_delta_net(name.partition(".linear_attn.")[2], weights, config.delta_net, config.family)
    if config.offset_norms and "norm" in name:
        return replace(weights, undo=lambda gains: gains - 1)
    return weights


def _of_delta_net(name: str, weights: Weights, net: DeltaNet, family: str) -> Weights:
    """For Qwen3.5, it lists the first value head of every key head, and then the second of each."""
    keys = 2 * net.key_heads * net.key_dim
    values_from = {"in_proj_qkv.weight": keys, "conv1d.weight": keys, "in_proj_z.weight": 0, "out_proj.weight": 0}
    if family != "qwen3_next" and name != "norm.weight":
        size, axis = net.value_dim if name in values_from else 1, -1 if name == "out_proj.weight" else 0
        heads = (1, net.value_heads // net.key_heads, net.key_heads, size)
        order = _swapped(weights, values_from.get(name, 0), *heads, axis=axis)
        weights = replace(weights, column_order=order) if axis else _reordered(weights, order)
    if name == "A_log":
        return replace(weights, undo=lambda rates: (-rates).log())
    return replace(weights, shape=(weights.shape[0], 1, *weights.shape[1:])) if name == "conv1d.weight" else weights


def _by_key_head(qkv: Weights, gate: Weights, net: DeltaNet) -> Weights:
    """Qwen3-Next keeps the rows of each key head together."""
    sizes = [*net.qkv_sizes, net.qkv_sizes[2]]
    _check_size(
        [*qkv.shape, *gate.shape], [sum(sizes[:3]), qkv.shape[-1], sizes[3], qkv.shape[-1]], f"{qkv.file}: {qkv.key}"
    )
    order = torch.cat([kind.view(net.key_heads, -1) for kind in torch.arange(sum(sizes)).split(sizes)], 1)
    return replace(qkv, shape=(sum(sizes), qkv.shape[1]), pieces=qkv.pieces + gate.pieces, row_order=order.flatten())


def _swapped(weights: Weights, start: int, outer: int, first: int, second: int, inner: int, axis: int = 0) -> Tensor:
    """The order that reads [outer, first, second, inner], from `start` on, as [outer, second, first, inner]."""
    end = start + outer * first * second * inner
    _check_size(weights.shape[axis], end, f"{weights.file}: {weights.key}")
    rest = torch.arange(start, end).view(outer, first, second, inner).transpose(1, 2)
    return torch.cat([torch.arange(start), rest.flatten()])


def _reordered(weights: Weights, order: Tensor) -> Weights:
    _check_size(weights.shape[0], len(order), f"{weights.file}: {weights.key}")
    return replace(weights, row_order=order)


def _check_size(found: object, expected: object, label: str) -> None:
    if found != expected:
        raise InputError(f"{label} has a size of {found}, and the file's settings call for {expected}")
