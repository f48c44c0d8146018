"""RoPE's settings, from any of the places that config.json has had for them."""

import logging
import math
import re
from dataclasses import replace
from typing import Any

from qwen_export.model.rope import Rope
from qwen_export.read.families import Family
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError

_log = logging.getLogger("qwen_export")

# These ask for another kind of RoPE than the one that is named.
_MEANT = re.compile(r"^((short_|long_)?factor)$|mrope|interleav|_attention$")


def read_rope(
    config: JsonObject, max_positions: int, head_dim: int, family: Family, yarn: float | None
) -> tuple[Rope, int]:
    """Also returns how many of a head's channels it turns. `yarn` is a factor to stretch plain RoPE by."""
    settings, hybrid = _gather(config), family.hybrid
    if yarn:
        settings = _stretched(settings, config, max_positions, yarn)
    entries = JsonObject(settings, config.origin)
    kind = entries.get("rope_type", "default")
    if kind not in ("default", "linear", "yarn", "llama3"):
        entries.refuse("rope_type", "only default, linear, yarn and llama3 RoPE are supported")
    turned = int(head_dim * entries.positive("partial_rotary_factor", 0.25 if hybrid else 1))
    if turned != head_dim and not (hybrid and turned % 2 == 0 and 0 < turned < head_dim):
        entries.refuse(
            "partial_rotary_factor",
            "must leave an even part of a head" if hybrid else "only whole heads can be rotated",
        )
    sections: Any = ()
    if hybrid or family.sections:  # on text, M-RoPE's three positions are equal, so it is plain RoPE
        sections = entries.get("mrope_section", family.sections)
        is_known = isinstance(sections, list | tuple) and [type(each) for each in sections] == [int] * 3
        sections = sections if is_known and entries.get("mrope_interleaved", True) is True else ()
        entries.get("mrope_interleaved")
    original = entries.count("original_max_position_embeddings", max_positions)
    rope = Rope(
        entries.positive("rope_theta", family.rope_base), kind, original_positions=original, sections=tuple(sections)
    )
    if rope.base <= 1:
        entries.refuse("rope_theta", "must be above 1")
    if kind == "linear":
        rope = replace(rope, factor=entries.positive("factor"))
    elif kind == "llama3":
        fast, slow = entries.positive("high_freq_factor"), entries.positive("low_freq_factor")
        if fast <= slow:
            entries.refuse("high_freq_factor", "must be above low_freq_factor")
        rope = replace(rope, factor=entries.positive("factor"), fast_turns=fast, slow_turns=slow)
    elif kind == "yarn":
        rope = _read_yarn(rope, entries, max_positions)
    for key, value in entries.unread().items():
        if value is not None and _MEANT.search(key):
            entries.refuse(key, f"not a setting of {kind} RoPE")
        if value is not None:
            _log.warning(
                "%s: %s is not a setting of %s RoPE, and is ignored as in transformers", entries.origin, key, kind
            )
    return rope, turned


def _read_yarn(rope: Rope, entries: JsonObject, max_positions: int) -> Rope:
    factor = entries.positive("factor", max_positions / rope.original_positions if "factor" in entries else None)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if all([entries.get("mscale"), entries.get("mscale_all_dim")]):
        amplitude = (1 + growth * entries.positive("mscale")) / (1 + growth * entries.positive("mscale_all_dim"))
    return replace(
        rope,
        factor=factor,
        fast_turns=entries.positive("beta_fast", 32),
        slow_turns=entries.positive("beta_slow", 1),
        truncate=entries.flag("truncate", True),
        amplitude=entries.positive("attention_factor", amplitude),
    )


def _stretched(settings: dict[str, Any], config: JsonObject, max_positions: int, factor: float) -> dict[str, Any]:
    if (kind := settings.get("rope_type") or "default") != "default":
        raise InputError(f"{config.origin}: RoPE is scaled already, by {kind}; leave out --yarn")
    # Qwen3's 40,960 is the 32,768 that it was trained on and that its recipe names, and room for a prompt.
    is_padded = str(config.get("model_type")).startswith("qwen3") and max_positions == 40960
    trained = {"original_max_position_embeddings": 32768 if is_padded else max_positions}
    return trained | settings | {"rope_type": "yarn", "factor": factor}


def _gather(config: JsonObject) -> dict[str, Any]:
    """RoPE's settings have lived in three places; merge them, and refuse any that disagree."""
    top_level = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    merged: dict[str, Any] = {key: config.get(key) for key in top_level if config.get(key) is not None}
    for place in ("rope_parameters", "rope_scaling"):
        block = config.get(place, {})
        if not isinstance(block, dict):
            config.refuse(place, "must be an object or null")
        for name, value in block.items():
            key = "rope_type" if name == "type" else name
            if merged.get(key) is None:
                merged[key] = value
            elif value is not None and value != merged[key]:
                config.refuse(place, f"its {name}, {value}, conflicts with {key} {merged[key]}; keep one")
    return merged
