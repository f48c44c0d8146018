"""config.json to a frozen Config. Whatever would change the arithmetic and is not understood is refused."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from qwen_export.model.rope import Rope, read_rope
from qwen_export.read.jsonfile import read_json
from qwen_export.read.jsonobject import Settings

_log = logging.getLogger("qwen_export")

_FAMILIES = {"qwen2": "Qwen2", "qwen3": "Qwen3", "llama": "Llama"}
# Training, bookkeeping and generation settings. The tensors' headers, not a dtype key, give the type.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|.*_pdrop|(torch_)?dtype|initializer_range|use_cache|pretraining_tp"
    r"|is_llama_config|transformers\.js_config|unsloth.*|output_.*|return_dict.*|id2label|label2id|attn_implementation"
    r"|max_window_layers|sliding_window|use_sliding_window|do_sample|temperature|top_[kp]|repetition_penalty"
)
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|attention|attn|window|expert|moe|router|softcap|logit|multiplier|scal(e|ar|ing)|norm|bias"
    r"|clip|_act|activation|residual|layer|head|quant|compress|mamba|ssm|mup|causal|bidirectional|auto_map"
)
_NEUTRAL_AT_ONE = re.compile(r"multiplier|scale|factor")


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer; None is full attention
    max_positions: int
    norm_epsilon: float
    rope: Rope
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_sizes(self) -> list[int]:
        return [self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim]


def read_config(path: Path) -> Config:
    settings = Settings(read_json(path), str(path))
    family = _family(settings)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"must divide num_attention_heads, {heads}")
    head_dim = settings.count("head_dim", 128 if family == "qwen3" else hidden // heads)
    if head_dim % 2:
        settings.refuse("head_dim", f"RoPE needs an even head size, not {head_dim}")
    positions = settings.count("max_position_embeddings", 2048 if family == "llama" else 32768, least=2)
    rope = read_rope(settings, positions)
    attention_bias = settings.flag("attention_bias")
    config = Config(
        family=family,
        vocab_size=settings.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(settings, family),
        max_positions=max(positions, rope.extended_positions),
        norm_epsilon=settings.positive("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=family != "qwen2" and attention_bias,
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied=settings.flag("tie_word_embeddings"),
    )
    _check_the_rest(settings)
    return config


def _family(settings: Settings) -> str:
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "quantized") if isinstance(quantization, dict) else "quantized"
        settings.refuse("quantization_config", f"{method} weights are not supported; use the bf16 or fp16 checkpoint")
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        settings.refuse("model_type", "only dense qwen2, qwen3 and llama are supported, not MoE or hybrid models")
    name = _FAMILIES[family]
    if settings.get("architectures", []) not in ([], [f"{name}ForCausalLM"], [f"{name}Model"]):
        settings.refuse("architectures", f"only {name}ForCausalLM is supported for model_type {family}")
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        settings.refuse("hidden_act", "only silu is supported")
    return family


def _windows(settings: Settings, family: str) -> tuple[int | None, ...]:
    layers = settings.count("num_hidden_layers")
    if layers > 1024:
        settings.refuse("num_hidden_layers", "the limit is 1024")
    window = None
    if family == "llama":
        if settings.get("sliding_window") is not None and settings.get("use_sliding_window") is not False:
            settings.refuse("sliding_window", "llama models have no sliding window")
    # An absent size means 4096, and a null one means no window.
    elif settings.flag("use_sliding_window") and (
        "sliding_window" not in settings or settings.get("sliding_window") is not None
    ):
        window = settings.count("sliding_window", 4096)
    kinds = settings.get("layer_types")
    if kinds is None:
        first = settings.count("max_window_layers", 28, least=0) if window else layers
        return tuple(window if index >= first else None for index in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        settings.refuse("layer_types", f"must list all {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            settings.refuse("layer_types", f"{kind} layers are not supported")
        if kind == "sliding_attention" and window is None:
            settings.refuse("layer_types", "sliding_attention needs use_sliding_window true and a sliding_window")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _check_the_rest(settings: Settings) -> None:
    for key, value in settings.unread().items():
        if _HARMLESS.fullmatch(key):
            continue
        if key in ("is_causal", "causal"):
            neutral = value is True
        elif _NEUTRAL_AT_ONE.search(key) and not isinstance(value, bool):
            neutral = value in (None, 1)
        else:
            neutral = not value
        if not neutral and _ARITHMETIC.search(key):
            settings.refuse(
                key, "this may change the model's arithmetic and is not supported; remove it if it does not"
            )
        if not neutral:
            _log.warning("%s: %s is ignored, as transformers ignores it", settings.origin, key)
