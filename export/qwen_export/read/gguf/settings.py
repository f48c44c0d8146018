"""A GGUF's settings as config.json had them. One that is not understood is refused."""

import logging
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gguf import PoolingType, dequantize

from qwen_export.model.rope import Rope
from qwen_export.read.families import FAMILIES
from qwen_export.read.gguf.file import Stored
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError

_log = logging.getLogger("qwen_export")

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"}
_FAMILIES |= {"qwen3next": "qwen3_next", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", "qwen3vl": "qwen3_vl"}
_YARN = {"original_context_length": "original_max_position_embeddings"}
_YARN |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_HARMLESS = ("vocab_size", "n_deepstack_layers", "rope.scaling.finetuned", "rope.scaling.original_context_length")
_NEUTRAL = {"attention.causal": True, "expert_count": 0, "expert_used_count": 0, "rope.scaling.factor": 1}
_NEUTRAL |= {"expert_shared_feed_forward_length": 0}
_OF_OLLAMA = re.compile(r"vision\.|image_token_id|v_head_reordered|mrope_|norm_top_k_prob")
_MOST_LAYERS = 1024
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


def family_of(settings: JsonObject) -> str:
    name = str(settings.get("general.architecture"))
    if settings.get("general.type") == "adapter":
        raise InputError(f"{settings.origin}: is a GGUF adapter, which is not read; give the PEFT adapter it came from")
    if name == "clip" or settings.get("general.type") in ("mmproj", "projector"):
        raise InputError(f"{settings.origin}: is a projector for images, which is not read; give the model's own GGUF")
    if name not in _FAMILIES:
        settings.refuse("general.architecture", f"only {', '.join(_FAMILIES)} are supported")
    return _FAMILIES[name]


def config_files(settings: JsonObject, tensors: dict[str, Stored]) -> dict[str, Any]:
    """By their names in a checkpoint. It takes RoPE's own tensor out of `tensors`."""
    family, prefix = family_of(settings), f"{settings.get('general.architecture')}."
    if turned := next((key for key in settings.unread() if key.startswith("prism.")), None):
        settings.refuse(turned, "weights that are stored turned are not supported")
    own = {key.removeprefix(prefix): value for key, value in settings.unread().items() if key.startswith(prefix)}
    entries, kind = JsonObject(own, settings.origin), FAMILIES[family]
    if any(map(_OF_OLLAMA.search, own)):
        raise InputError(
            f"{settings.origin}: is in ollama's own layout for {family}, which is not read; "
            "use a GGUF from llama.cpp's converter, or the original checkpoint"
        )
    if entries.count("block_count") > _MOST_LAYERS:
        entries.refuse("block_count", f"the limit is {_MOST_LAYERS}")
    layers = entries.count("block_count") - entries.count("nextn_predict_layers", 0, least=0)
    hidden, heads = entries.count("embedding_length"), entries.count("attention.head_count")
    head_dim = entries.count("attention.key_length", hidden // heads)
    if entries.count("attention.value_length", head_dim) != head_dim:
        entries.refuse("attention.value_length", "must be that of the keys")
    if "token_embd.weight" not in tensors:
        raise InputError(f"{settings.origin}: has no token_embd.weight, so it is not a whole model")
    config = {
        "model_type": family,
        "architectures": [f"{kind.class_name}ForCausalLM"],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": entries.count("feed_forward_length", 0, least=0),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": entries.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": entries.count("context_length"),
        "rms_norm_eps": entries.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(entries, head_dim, tensors.pop("rope_freqs.weight", None)),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": _has(tensors, r"attn_output\.bias"),
    }
    if family == "llama":
        config["mlp_bias"] = _has(tensors, r"ffn_down\.bias")
    if family == "qwen2_moe":
        config["qkv_bias"] = _has(tensors, r"attn_q(kv)?\.bias")
    config |= _experts(entries, family, tensors) if kind.sparse else {}
    config |= _delta_net(entries, layers) if kind.hybrid else {}
    files = {"config.json": config, "generation_config.json": _sampling(settings)} | _for_retrieval(entries, config)
    for key, value in entries.unread().items():
        if key not in _HARMLESS and value != _NEUTRAL.get(key):
            entries.refuse(key, "this may change the model's arithmetic, and is not supported")
    return files


def _has(tensors: Collection[str], pattern: str) -> bool:
    return any(re.search(pattern, name) for name in tensors)


def _rope(entries: JsonObject, head_dim: int, divisors: Stored | None) -> dict[str, Any]:
    base, kind = entries.positive("rope.freq_base", 10000), entries.get("rope.scaling.type", "none")
    rope: dict[str, Any] = {"rope_theta": base, "rope_type": "default" if kind == "none" else kind}
    if (turned := entries.count("rope.dimension_count", head_dim)) != head_dim or "ssm.state_size" in entries:
        rope["partial_rotary_factor"] = turned / head_dim
    if isinstance(sections := entries.get("rope.dimension_sections"), list):
        rope["mrope_section"] = sections[:3]
    if kind not in ("none", "linear", "yarn") or (kind != "none" and divisors):
        entries.refuse("rope.scaling.type", "only linear and yarn are supported")
    if kind != "none":
        rope["factor"] = entries.positive("rope.scaling.factor")
    if kind == "yarn":
        # The converter stores here either a setting that transformers applies, or another that it does not.
        if entries.get("rope.scaling.yarn_attn_factor") is not None:
            _log.warning("%s: yarn_attn_factor is ignored, as llama.cpp ignores it", entries.origin)
        rope |= {
            name: value for key, name in _YARN.items() if (value := entries.get(f"rope.scaling.{key}")) is not None
        }
    return rope | _as_llama_3(entries, divisors, base, turned) if divisors else rope


def _as_llama_3(entries: JsonObject, stored: Stored, base: float, turned: int) -> dict[str, Any]:
    """The converter keeps only what each frequency is divided by. They must be what Llama 3's settings give."""
    if stored.shape == (turned // 2,) and stored.kind.name == "F32":
        divisors = torch.from_numpy(np.array(dequantize(stored.read(), stored.kind))).flatten()
        rope = Rope(base, "llama3", float(divisors.max()), 8192, fast_turns=4, slow_turns=1)
        if torch.allclose(Rope(base).frequencies(turned) / rope.frequencies(turned), divisors, rtol=1e-4):
            usual = {"original_max_position_embeddings": 8192, "high_freq_factor": 4, "low_freq_factor": 1}
            return {"rope_type": "llama3", "factor": rope.factor} | usual
    raise InputError(f"{entries.origin}: its rope_freqs are not those of Llama 3, and no others are supported")


def _experts(entries: JsonObject, family: str, tensors: dict[str, Stored]) -> dict[str, Any]:
    """The file does not say whether the experts' shares are normalized: llama.cpp goes by the family."""
    widths = {name: stored.shape[-1] for name, stored in tensors.items()}  # which the first files do not state
    experts = {
        "num_experts": entries.count("expert_count"),
        "num_experts_per_tok": entries.count("expert_used_count"),
        "moe_intermediate_size": entries.count("expert_feed_forward_length", widths.get("blk.0.ffn_down_exps.weight")),
        "norm_topk_prob": family != "qwen2_moe",
    }
    if FAMILIES[family].shared_expert:
        width = widths.get("blk.0.ffn_down_shexp.weight")
        experts["shared_expert_intermediate_size"] = entries.count("expert_shared_feed_forward_length", width)
    return experts


def _delta_net(entries: JsonObject, layers: int) -> dict[str, Any]:
    heads, interval = entries.count("ssm.time_step_rank"), entries.count("full_attention_interval", 4)
    recurrent = entries.get("attention.recurrent_layers", [(layer + 1) % interval for layer in range(layers)])
    if not isinstance(recurrent, list):
        entries.refuse("attention.recurrent_layers", "must be a list")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_num_key_heads": entries.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": entries.count("ssm.state_size"),
        "linear_value_head_dim": entries.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": entries.count("ssm.conv_kernel"),
    }


def _sampling(settings: JsonObject) -> dict[str, Any]:
    """It does not keep do_sample, so a temperature or a filter stands for that."""
    found = {name: settings.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    has_filter = any(found[name] for name in ("top_k", "top_p", "min_p"))
    samples = has_filter if found["temperature"] is None else bool(found["temperature"])
    return found | {"do_sample": samples} if any(value is not None for value in found.values()) else {}


def _for_retrieval(entries: JsonObject, config: dict[str, Any]) -> dict[str, Any]:
    """The files that say that a checkpoint embeds or reranks."""
    pooling, name = entries.count("pooling_type", 0, least=0), FAMILIES[config["model_type"]].class_name
    if pooling == PoolingType.NONE:
        return {}
    if pooling == PoolingType.RANK and entries.get("classifier.output_labels") == ["yes", "no"]:
        return {"config.json": config | {"architectures": [f"{name}ForSequenceClassification"]}}
    if pooling not in (PoolingType.MEAN, PoolingType.LAST):
        entries.refuse("pooling_type", "only the mean, the last token and a reranker's yes or no are supported")
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    mode = {"pooling_mode": "mean" if pooling == PoolingType.MEAN else "lasttoken"}
    return {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{modules[path]}"} for path in modules],
        "1_Pooling/config.json": mode | {"word_embedding_dimension": config["hidden_size"]},
    }
