"""The keys of config.json that its family does not read: passed over if they cannot matter, and else refused."""

import logging
import re
from typing import Any

from qwen_export.model.config import Config
from qwen_export.read.jsonobject import JsonObject

_log = logging.getLogger("qwen_export")

# Training, bookkeeping and generation settings. The tensors' headers, not a dtype key, give the type.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|.*_pdrop|(torch_)?dtype|initializer_range|use_cache|pretraining_tp"
    r"|is_llama_config|transformers\.js_config|unsloth.*|return_dict.*|id2label|label2id|attn_implementation"
    r"|output_(attentions|hidden_states|router_logits|scores|logits|past)"
    r"|max_window_layers|sliding_window|use_sliding_window|do_sample|temperature|top_[kp]|repetition_penalty"
    r"|mtp_.*|num_nextn_predict_layers|mamba_ssm_dtype|vision_config|language_model_only|num_labels|problem_type"
    r"|(quantization|compression)_config|.*_loss(_(coef|alpha|weight|factor))?|.*layerdrop|router_jitter_noise"
    r"|(use_)?flash_att(n|ention)(_2)?|experts_implementation|(num_)?logits_to_keep|.*_checkpointing"
)
# Each would come with tensors of its own, and the tensors are held to the family one by one.
_SHOWN_BY_TENSORS = re.compile(
    r"(use_)?(qk_(layer_?)?norm|((qkv|mlp|attention|o_proj|lm_head)_)?bias)|shared_expert_intermediate_size"
)
_ONLY_WITH_EXPERTS = re.compile(
    r"num_experts_per_tok|moe_intermediate_size|norm_topk_prob|decoder_sparse_step|mlp_only_layers"
)
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|attention|attn|window|expert|moe|router|softcap|logit|multiplier|scal(e|ar|ing)|norm|bias"
    r"|clip|_act|activation|residual|layer|head|quant|compress|mamba|ssm|mup|causal|bidirectional|auto_map"
)
_NEUTRAL_AT_ONE = re.compile(r"multiplier|scale|factor")


def check_leftovers(entries: JsonObject, config: Config) -> None:
    computed = _in_other_words(config)
    for key, value in entries.unread().items():
        if value is None or _HARMLESS.fullmatch(key) or _ONLY_WITH_EXPERTS.fullmatch(key):
            continue
        spelling = value.lower().replace("_", "") if isinstance(value, str) else value
        if spelling in computed.get(key, ()) or (key not in computed and _is_neutral(key, value)):
            continue
        if _ARITHMETIC.search(key) and not _SHOWN_BY_TENSORS.fullmatch(key):
            entries.refuse(key, "this may change the model's arithmetic and is not supported; remove it if it does not")
        _log.warning("%s: %s is ignored, as transformers ignores it", entries.origin, key)


def _in_other_words(config: Config) -> dict[str, tuple[Any, ...]]:
    """What we compute, under the names that other families and training frameworks give it."""
    facts = {
        "use_qk_norm qk_norm qk_layernorm": (config.qk_norm,),
        "qkv_bias use_qkv_bias": (config.qkv_bias,),
        "is_causal causal scale_attn_weights use_rope use_rms_norm": (True,),
        "layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps": (config.norm_epsilon,),
        "num_layers n_layer n_layers": (config.layers,),
        "num_heads n_head n_heads": (config.heads,),
        "num_kv_heads n_kv_heads": (config.kv_heads,),
        "head_size": (config.head_dim,),
        "rotary_dim": (config.rotary_dim,),
        "rotary_pct": (config.rotary_dim / config.head_dim,),
        "rotary_base rotary_emb_base": (config.rope.base,),
        "hidden_activation activation_function": ("silu", "swish", "swiglu"),
        "norm_type normalization": ("rmsnorm", "rms"),
    }
    return {key: values for keys, values in facts.items() for key in keys.split()}


def _is_neutral(key: str, value: Any) -> bool:
    return value == 1 if _NEUTRAL_AT_ONE.search(key) and not isinstance(value, bool) else not value
