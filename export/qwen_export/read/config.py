"""config.json to a frozen Config. Whatever would change the arithmetic and is not understood is refused."""

import logging
from pathlib import Path
from typing import Any

from qwen_export.model.config import Config
from qwen_export.read.families import FAMILIES, read_delta_net, read_experts
from qwen_export.read.jsonfile import read_json
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.leftovers import check_leftovers
from qwen_export.read.rope import read_rope

_log = logging.getLogger("qwen_export")


def read_config(path: Path, yarn: float | None = None) -> Config:
    entries = JsonObject(text_settings(read_json(path)), str(path))
    name = _family(entries)
    family, kind = FAMILIES[name].base, FAMILIES[name]
    hidden, heads = entries.count("hidden_size"), entries.count("num_attention_heads")
    kv_heads = entries.count("num_key_value_heads", heads)
    if heads % kv_heads:
        entries.refuse("num_key_value_heads", f"must divide num_attention_heads, {heads}")
    head_dim = entries.count("head_dim", kind.head_dim or hidden // heads)
    if head_dim % 2:
        entries.refuse("head_dim", f"RoPE needs an even head size, not {head_dim}")
    positions = entries.count("max_position_embeddings", 2048 if family == "llama" else 32768, least=2)
    rope, rotary_dim = read_rope(entries, positions, head_dim, kind, yarn)
    layers = entries.count("num_hidden_layers")
    if layers > 1024:
        entries.refuse("num_hidden_layers", "the limit is 1024")
    positions = _plain_positions(entries, max(positions, rope.extended_positions))
    if name != family and _window(entries):
        entries.refuse("use_sliding_window", f"sliding windows are not supported for {name}")
    experts = read_experts(entries, name, layers) if kind.sparse else None
    all_sparse = experts is not None and len(experts.layers) == layers
    attention_bias = entries.flag("attention_bias")
    config = Config(
        family=name,
        vocab_size=entries.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=entries.count("intermediate_size", 0 if all_sparse else None, least=not all_sparse),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=(None,) * layers if kind.hybrid else _windows(entries, family, layers, positions),
        max_positions=positions,
        norm_epsilon=entries.positive("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=entries.flag("qkv_bias", True) if name == "qwen2_moe" else family == "qwen2" or attention_bias,
        out_bias=family != "qwen2" and attention_bias,
        mlp_bias=family == "llama" and entries.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied=entries.flag("tie_word_embeddings"),
        rotary_dim=rotary_dim,
        gated_attention=kind.hybrid,
        offset_norms=kind.hybrid,
        delta_net=read_delta_net(entries, layers) if kind.hybrid else None,
        experts=experts,
    )
    check_leftovers(entries, config)
    return config


def text_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint nests its text model's settings. What stands outside them wins, as in transformers."""
    if not isinstance(inner := saved.get("text_config"), dict):
        return saved
    return inner | {key: value for key, value in saved.items() if key != "text_config" and value is not None}


def _family(entries: JsonObject) -> str:
    family = str(entries.get("model_type")).removesuffix("_text")
    if family.startswith("qwen4"):
        entries.refuse("model_type", "Qwen4's several residual streams and sparse attention are not supported")
    if family in ("qwen2_vl", "qwen2_5_vl"):
        entries.refuse("model_type", "Qwen2-VL and Qwen2.5-VL are not supported; Qwen3-VL and Qwen3.5 are")
    if family not in FAMILIES:
        entries.refuse("model_type", f"only {', '.join(FAMILIES)} are supported")
    name = FAMILIES[family].class_name
    endings = ["ForCausalLM", "Model", "ForSequenceClassification"]
    endings += ["ForConditionalGeneration", "TextModel"] if FAMILIES[family].sections else []
    if entries.get("architectures", []) not in ([], *([name + ending] for ending in endings)):
        entries.refuse("architectures", f"only {name}ForCausalLM is supported for model_type {family}")
    if entries.get("hidden_act", "silu") not in ("silu", "swish"):
        entries.refuse("hidden_act", "only silu is supported")
    return family


def _window(entries: JsonObject) -> int | None:
    """An absent size means 4096, and a null one means no window."""
    is_null = "sliding_window" in entries and entries.get("sliding_window") is None
    return entries.count("sliding_window", 4096) if entries.flag("use_sliding_window") and not is_null else None


def _windows(entries: JsonObject, family: str, layers: int, positions: int) -> tuple[int | None, ...]:
    window = None
    if family != "llama":
        window = _window(entries)
    elif entries.get("use_sliding_window") is not False and entries.count("sliding_window", positions) < positions:
        entries.refuse("sliding_window", "llama models have no sliding window")
    kinds = entries.get("layer_types")
    if kinds is None:
        first = entries.count("max_window_layers", 28, least=0) if window else layers
        return tuple(window if index >= first else None for index in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        entries.refuse("layer_types", f"must list all {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            entries.refuse("layer_types", f"{kind} layers are not supported")
        if kind == "sliding_attention" and window is None:
            entries.refuse("layer_types", "sliding_attention needs use_sliding_window true and a sliding_window")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _plain_positions(entries: JsonObject, positions: int) -> int:
    """Dual chunk attention is plain attention within its first chunk, so the context ends there."""
    key = "dual_chunk_attention_config"
    if not (saved := entries.get(key)):
        return positions
    if not isinstance(saved, dict):
        entries.refuse(key, "must be an object")
    chunks = JsonObject(saved, f"{entries.origin}: {key}")
    local = chunks.count("local_size", least=0)
    first = chunks.count("chunk_size", least=local + 2) - local
    plain = min(first, chunks.count("original_max_position_embeddings", first, least=2))
    if plain < positions:
        _log.warning("%s: %s is not applied, so the context ends at %d, where it begins", entries.origin, key, plain)
    return min(plain, positions)
