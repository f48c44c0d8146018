"""config.json to a frozen Config. Whatever would change the arithmetic and is not understood is refused."""

import logging
import re
from pathlib import Path
from typing import Any

from qwen_export.model.config import Config
from qwen_export.read.families import FAMILIES, read_delta_net, read_experts
from qwen_export.read.jsonfile import read_json
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.rope import read_rope

_log = logging.getLogger("qwen_export")

# Training, bookkeeping and generation settings. The tensors' headers, not a dtype key, give the type.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|.*_pdrop|(torch_)?dtype|initializer_range|use_cache|pretraining_tp"
    r"|is_llama_config|transformers\.js_config|unsloth.*|return_dict.*|id2label|label2id|attn_implementation"
    r"|output_(attentions|hidden_states|router_logits|scores|past)"
    r"|max_window_layers|sliding_window|use_sliding_window|do_sample|temperature|top_[kp]|repetition_penalty"
    r"|router_aux_loss_coef|mtp_.*|mamba_ssm_dtype|vision_config|language_model_only|num_labels|problem_type"
    r"|(quantization|compression)_config"
)
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|attention|attn|window|expert|moe|router|softcap|logit|multiplier|scal(e|ar|ing)|norm|bias"
    r"|clip|_act|activation|residual|layer|head|quant|compress|mamba|ssm|mup|causal|bidirectional|auto_map"
)
_NEUTRAL_AT_ONE = re.compile(r"multiplier|scale|factor")


def read_config(path: Path) -> Config:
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
    rope, rotary_dim = read_rope(entries, positions, head_dim, kind.hybrid)
    layers = entries.count("num_hidden_layers")
    if layers > 1024:
        entries.refuse("num_hidden_layers", "the limit is 1024")
    if name != family and entries.flag("use_sliding_window"):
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
        windows=(None,) * layers if kind.hybrid else _windows(entries, family, layers),
        max_positions=max(positions, rope.extended_positions),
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
    _check_the_rest(entries)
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
    if family not in FAMILIES:
        entries.refuse("model_type", f"only {', '.join(FAMILIES)} are supported")
    name = FAMILIES[family].class_name
    endings = ["ForCausalLM", "Model", "ForSequenceClassification"]
    endings += ["ForConditionalGeneration", "TextModel"] if family.startswith("qwen3_5") else []
    if entries.get("architectures", []) not in ([], *([name + ending] for ending in endings)):
        entries.refuse("architectures", f"only {name}ForCausalLM is supported for model_type {family}")
    if entries.get("hidden_act", "silu") not in ("silu", "swish"):
        entries.refuse("hidden_act", "only silu is supported")
    return family


def _windows(entries: JsonObject, family: str, layers: int) -> tuple[int | None, ...]:
    window = None
    if family == "llama":
        if entries.get("sliding_window") is not None and entries.get("use_sliding_window") is not False:
            entries.refuse("sliding_window", "llama models have no sliding window")
    # An absent size means 4096, and a null one means no window.
    elif entries.flag("use_sliding_window") and (
        "sliding_window" not in entries or entries.get("sliding_window") is not None
    ):
        window = entries.count("sliding_window", 4096)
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


def _check_the_rest(entries: JsonObject) -> None:
    for key, value in entries.unread().items():
        if _HARMLESS.fullmatch(key):
            continue
        if key in ("is_causal", "causal"):
            neutral = value is True
        elif _NEUTRAL_AT_ONE.search(key) and not isinstance(value, bool):
            neutral = value in (None, 1)
        else:
            neutral = not value
        if not neutral and _ARITHMETIC.search(key):
            entries.refuse(key, "this may change the model's arithmetic and is not supported; remove it if it does not")
        if not neutral:
            _log.warning("%s: %s is ignored, as transformers ignores it", entries.origin, key)
