"""The one description of a layer's weights. Reading, rotation and size estimates follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts

Shape = tuple[int, ...]
Join = Callable[[list[Tensor]], Tensor]

MIXER_NORM, MLP_NORM = "attention_norm", "mlp_norm"
# Matrices that are small and never quantized. A slip in a router would pick another expert.
FLOAT_MATRICES = ("gain", "router", "shared_gate")


@dataclass(frozen=True)
class Entry:
    parts: dict[str, Shape]  # the checkpoint's tensors whose rows make it up, by their names inside a layer
    reads_through: str | None = None  # if it reads the residual stream: the norm that comes between
    writes: bool = False  # whether its output is added to the residual stream
    join: Join = torch.cat

    @property
    def shape(self) -> Shape:
        first, *_ = self.parts.values()
        return (sum(shape[0] for shape in self.parts.values()), *first[1:])


Table = dict[str, Entry]


def layer_table(config: Config, layer: int) -> Table:
    """Under the definition's names, in the order of the data file."""
    hidden, delta_net, experts = config.hidden_size, config.delta_net_at(layer), config.experts_at(layer)
    table = {
        MIXER_NORM: gain(config, "input_layernorm", hidden),
        MLP_NORM: gain(config, "post_attention_layernorm", hidden),
    }
    table |= _delta_net(config, delta_net) if delta_net else _attention(config)
    table |= _experts(config, experts) if experts else _feed_forward(config, "", "mlp", config.intermediate_size)
    if config.qk_norm and not delta_net:
        table |= {name: gain(config, f"self_attn.{name}", config.head_dim) for name in ("q_norm", "k_norm")}
    return table


def gain(config: Config, name: str, size: int) -> Entry:
    return Entry(
        {f"{name}.weight": (size,)}, join=lambda parts: parts[0].float() + 1 if config.offset_norms else parts[0]
    )


def expert_prefix(number: int) -> str:
    return f"experts.{number}."


def _matrix(
    name: str, rows: dict[str, int], columns: int, norm: str | None, bias: bool = False, join: Join = torch.cat
) -> Table:
    """A matrix with no norm before it is one that writes."""
    table = {name: Entry({f"{part}.weight": (count, columns) for part, count in rows.items()}, norm, not norm, join)}
    if bias:
        table[f"{name}_bias"] = Entry({f"{part}.bias": (count,) for part, count in rows.items()}, None, not norm, join)
    return table


def _attention(config: Config) -> Table:
    hidden, (q, k, v) = config.hidden_size, config.qkv_sizes
    rows = {"self_attn.q_proj": 2 * q if config.gated_attention else q, "self_attn.k_proj": k, "self_attn.v_proj": v}
    join: Join = partial(_gates_last, config.head_dim) if config.gated_attention else torch.cat
    table = _matrix("qkv", rows, hidden, MIXER_NORM, config.qkv_bias, join)
    return table | _matrix("out", {"self_attn.o_proj": hidden}, q, None, config.out_bias)


def _gates_last(head_dim: int, parts: list[Tensor]) -> Tensor:
    """q_proj holds each head's query and then its gate."""
    queries, gates = parts[0].unflatten(0, (-1, 2, head_dim)).unbind(1)
    return torch.cat([queries.flatten(0, 1), *parts[1:], gates.flatten(0, 1)])


def _delta_net(config: Config, net: DeltaNet) -> Table:
    channels, values, heads, _ = net.mixed_sizes
    rows = dict(zip(("qkv", "z", "b", "a"), net.mixed_sizes, strict=True))
    join: Join = torch.cat
    if config.family == "qwen3_next":
        rows, join = {"qkvz": channels + values, "ba": 2 * heads}, partial(_ungrouped, net)
    rows = {f"linear_attn.in_proj_{name}": count for name, count in rows.items()}
    return {
        **_matrix("mixed", rows, config.hidden_size, MIXER_NORM, join=join),
        **_matrix("out", {"linear_attn.out_proj": config.hidden_size}, values, None),
        "conv": Entry({"linear_attn.conv1d.weight": (channels, 1, net.kernel)}),
        "decay_rate": Entry({"linear_attn.A_log": (heads,)}, join=lambda parts: -parts[0].float().exp()),
        "step_bias": Entry({"linear_attn.dt_bias": (heads,)}),
        "delta_norm": Entry({"linear_attn.norm.weight": (net.value_dim,)}),
    }


def _ungrouped(net: DeltaNet, parts: list[Tensor]) -> Tensor:
    """Qwen3-Next keeps the rows of each key head together."""
    group = net.value_heads // net.key_heads
    sizes = [net.key_dim] * 2 + [group * net.value_dim] * 2, [group] * 2
    by_head = [part.unflatten(0, (net.key_heads, -1)) for part in parts]
    return torch.cat(
        [kind.flatten(0, 1) for part, own in zip(by_head, sizes, strict=True) for kind in part.split(own, 1)]
    )


def _feed_forward(config: Config, prefix: str, source: str, size: int) -> Table:
    hidden, rows = config.hidden_size, {f"{source}.gate_proj": size, f"{source}.up_proj": size}
    table = _matrix(f"{prefix}gate_up", rows, hidden, MLP_NORM, config.mlp_bias)
    return table | _matrix(f"{prefix}down", {f"{source}.down_proj": hidden}, size, None, config.mlp_bias)


def _experts(config: Config, experts: Experts) -> Table:
    table = _matrix("router", {"mlp.gate": experts.count}, config.hidden_size, MLP_NORM)
    if experts.shared_size:
        table |= _matrix("shared_gate", {"mlp.shared_expert_gate": 1}, config.hidden_size, MLP_NORM)
        table |= _feed_forward(config, "", "mlp.shared_expert", experts.shared_size)
    for number in range(experts.count):
        table |= _feed_forward(config, expert_prefix(number), f"mlp.experts.{number}", experts.size)
    return table
