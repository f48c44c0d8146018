"""A checkpoint's default sampling settings."""

import logging
import re
from typing import Any

from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import check_sampling

_log = logging.getLogger("qwen_export")

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
_DEFAULT_TOP_K = 50  # transformers', under do_sample
# From the model cards. Greedy decoding makes these families loop while they think.
_QWEN3 = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_QWEN3_5 = {"temperature": 1.0, "top_k": 20, "presence_penalty": 1.5}
# Settings of transformers' generate() that change no token, or that are read apart.
_NO_NOTICE = re.compile(
    r"_.*|.*_version|(bos|eos|pad)_token_id|do_sample|use_cache|cache_.*|output_.*|return_.*|max_length"
)
_NEUTRAL_AT_ONE = re.compile(r"num_.*|typical_p|.*(length|repetition)_penalty|guidance_scale")
# Those that an old config.json may hold among the model's own.
_GENERATION_KEY = re.compile(r"num_beams|typical_p|.*_cutoff|top_h|.*ngram_size|min_.*|.*suppress_tokens|bad_words_ids")


def read_sampling(entries: JsonObject, all_about_generation: bool, family: str, template: str) -> dict[str, Any]:
    """`entries` are those of generation_config.json or, if there is none, of config.json."""
    defaults = {name: value for name in _SETTINGS if (value := entries.get(name)) is not None}
    _mention_unapplied(entries, all_about_generation)
    # transformers saves a generation_config.json that says nothing beside a fine-tune of a model that had none.
    if not defaults and entries.get("do_sample") is None and (published := _published(family, template)):
        words = ", ".join(f"{name} {value:g}" for name, value in published.items())
        _log.warning("the checkpoint has no sampling settings, so those published for its family are stored: %s", words)
        return dict(published)
    if "top_k" in defaults:
        defaults["top_k"] = max(0, entries.count("top_k", least=-1))  # vLLM's users write -1 for off
    try:
        check_sampling(defaults)
    except InputError as error:
        raise InputError(f"{entries.origin}: {error}") from error
    defaults["temperature"] = defaults.get("temperature", 1.0) if entries.flag("do_sample") else 0.0
    if entries.flag("do_sample") and "top_k" not in entries:  # a null turns it off
        defaults["top_k"] = _DEFAULT_TOP_K
    return {name: value if name == "top_k" else float(value) for name, value in defaults.items()}


def _published(family: str, template: str) -> dict[str, Any]:
    """Only for a chat model. One of Qwen3 is known by its thinking turns, which its base models' users replace."""
    if family.startswith("qwen3_5") and template:
        return _QWEN3_5
    return _QWEN3 if family.startswith("qwen3") and "reasoning_content" in template else {}


def _mention_unapplied(entries: JsonObject, all_about_generation: bool) -> None:
    for key, value in entries.unread().items():
        relevant = not _NO_NOTICE.fullmatch(key) if all_about_generation else _GENERATION_KEY.fullmatch(key)
        if relevant and value and not (value == 1 and _NEUTRAL_AT_ONE.fullmatch(key)):
            _log.warning("%s: %s is not applied by the runtime", entries.origin, key)
