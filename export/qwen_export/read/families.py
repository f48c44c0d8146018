"""The model types that we compute, and the settings of their DeltaNet layers and experts."""

from typing import NamedTuple

from qwen_export.model.config import DeltaNet, Experts
from qwen_export.read.jsonobject import JsonObject

_MOST_EXPERTS = 4096


class Family(NamedTuple):
    class_name: str
    base: str  # the dense family whose attention it has
    head_dim: int | None = None  # the default; None for hidden / heads
    hybrid: bool = False
    sparse: bool = False
    shared_expert: bool = False
    sections: tuple[int, ...] = ()  # of RoPE, by default, if it has a vision tower
    rope_base: float = 10000


FAMILIES = {
    "llama": Family("Llama", "llama"),
    "qwen2": Family("Qwen2", "qwen2"),
    "qwen3": Family("Qwen3", "qwen3", 128),
    "qwen2_moe": Family("Qwen2Moe", "qwen2", sparse=True, shared_expert=True),
    "qwen3_moe": Family("Qwen3Moe", "qwen3", sparse=True),
    "qwen3_next": Family("Qwen3Next", "qwen3", 256, hybrid=True, sparse=True, shared_expert=True),
    "qwen3_5": Family("Qwen3_5", "qwen3", 256, hybrid=True, sections=(11, 11, 10)),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe", "qwen3", 256, hybrid=True, sparse=True, shared_expert=True, sections=(11, 11, 10)
    ),
    "qwen3_vl": Family("Qwen3VL", "qwen3", 128, sections=(24, 20, 20), rope_base=500000),
}


def read_delta_net(entries: JsonObject, layers: int) -> DeltaNet | None:
    interval = entries.count("full_attention_interval", 4)
    default = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)]
    kinds = entries.get("layer_types", default)
    if not isinstance(kinds, list) or len(kinds) != layers:
        entries.refuse("layer_types", f"must list all {layers} layers")
    if other := [kind for kind in kinds if kind not in ("linear_attention", "full_attention")]:
        entries.refuse("layer_types", f"{other[0]} layers are not supported")
    if "full_attention" not in kinds:
        entries.refuse("layer_types", "at least one layer must be full_attention")
    if entries.get("attn_output_gate", True) is not True:
        entries.refuse("attn_output_gate", "this family's attention is always gated")
    if entries.get("output_gate_type", "silu") not in ("silu", "swish"):
        entries.refuse("output_gate_type", "only silu is supported")
    net = DeltaNet(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=entries.count("linear_num_key_heads", 16),
        value_heads=entries.count("linear_num_value_heads", 32),
        key_dim=entries.count("linear_key_head_dim", 128),
        value_dim=entries.count("linear_value_head_dim", 128),
        kernel=entries.count("linear_conv_kernel_dim", 4, least=2),
    )
    if net.value_heads % net.key_heads:
        entries.refuse("linear_num_key_heads", f"must divide linear_num_value_heads, {net.value_heads}")
    return net if net.layers else None


def read_experts(entries: JsonObject, name: str, layers: int) -> Experts | None:
    counts = {
        entries.count(key, least=0) for key in ("num_experts", "num_local_experts") if entries.get(key) is not None
    }
    if len(counts) != 1 or (count := counts.pop()) > _MOST_EXPERTS:
        entries.refuse(
            "num_experts", f"must be given, agree with any num_local_experts, and be at most {_MOST_EXPERTS}"
        )
    dense, step = entries.get("mlp_only_layers", []), entries.count("decoder_sparse_step", 1)
    if not isinstance(dense, list) or not all(type(layer) is int for layer in dense):
        entries.refuse("mlp_only_layers", "must be a list of layer numbers")
    normalized = entries.flag("norm_topk_prob", FAMILIES[name].hybrid)
    if name == "qwen3_5_moe":
        for key, unusual in (
            ("mlp_only_layers", dense),
            ("decoder_sparse_step", step > 1),
            ("norm_topk_prob", not normalized),
        ):
            if unusual:
                entries.refuse(key, "Qwen3.5 has experts in every layer, and always normalizes their shares")
    experts = Experts(
        layers=tuple(index for index in range(layers) if count and index not in dense and (index + 1) % step == 0),
        count=count,
        active=entries.count("num_experts_per_tok"),
        size=entries.count("moe_intermediate_size"),
        normalized=normalized,
        shared_size=entries.count("shared_expert_intermediate_size") if FAMILIES[name].shared_expert else 0,
    )
    if experts.layers and experts.active > count:
        entries.refuse("num_experts_per_tok", f"is more than the {count} experts")
    return experts if experts.layers else None
