"""A quantized release's quantization_config. A layout that is not known is refused by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qwen_export.read.jsonfile import read_json, read_optional_json
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError

_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Rule(NamedTuple):
    """Settings for the modules whose names begin with a match."""

    modules: re.Pattern[str]
    symmetric: bool
    reordered: bool


class Scheme(NamedTuple):
    method: str  # awq, gptq, gptq_v2, compressed-tensors or fp8
    symmetric: bool | None = None  # None where the config does not say
    block: tuple[int, ...] = ()  # rows and columns that share a scale, in FP8
    reordered: bool = False  # whether a group's columns are scattered over the row
    rules: tuple[Rule, ...] = ()  # the first that matches wins
    is_labelled: bool = True  # False if gptq is only the default of two conventions

    def of(self, module: str) -> "Scheme":
        rule = next((rule for rule in self.rules if rule.modules.match(module)), None)
        return self._replace(symmetric=rule.symmetric, reordered=rule.reordered) if rule else self


def read_scheme(folder: Path) -> Scheme | None:
    path = folder / "config.json"
    config = read_json(path)
    saved = config.get("quantization_config") or config.get("compression_config")
    saved = saved or (config.get("text_config") or {}).get("quantization_config")
    for name, method in _OLDER_FILES.items():
        if not saved and (older := read_optional_json(folder / name)):
            path, saved = folder / name, {"quant_method": method} | older
    if not saved:
        return None
    if not isinstance(saved, dict):
        raise InputError(f"{path}: quantization_config must be an object")
    entries = JsonObject(saved, f"{path}: quantization_config")
    gptq = partial(_gptq, folder=folder)
    readers: dict[str, Callable[[JsonObject], Scheme]]
    readers = {"awq": _awq, "gptq": gptq, "compressed-tensors": _compressed, "fp8": _fp8}
    if (method := str(entries.get("quant_method")).lower()) not in readers:
        entries.refuse("quant_method", f"only {', '.join(readers)} are supported; use the bf16 checkpoint")
    return readers[method](entries)


def _awq(entries: JsonObject) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        if str(entries.get(key, "gemm")).lower() != "gemm":
            entries.refuse(key, "only AWQ's GEMM layout is supported")
    for key in ("bits", "w_bit"):
        if entries.get(key, 4) != 4:
            entries.refuse(key, "only 4-bit AWQ is supported")
    return Scheme("awq")


def _gptq(entries: JsonObject, folder: Path) -> Scheme:
    if entries.get("bits") not in (4, 8):
        entries.refuse("bits", "only 4 and 8 are supported")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if entries.get(key):
            entries.refuse(key, "this is not supported")
    symmetric, static = entries.flag("sym", True), entries.flag("static_groups")
    reordered, rules = entries.flag("desc_act") and not static, []
    if not isinstance(dynamic := entries.get("dynamic", {}), dict):
        entries.refuse("dynamic", "must map patterns to settings")
    for pattern, changes in dynamic.items():
        if pattern.startswith("-:"):  # what it excludes is stored in floats, which the tensors show
            continue
        own = JsonObject(changes if isinstance(changes, dict) else {}, f"{entries.origin}: dynamic: {pattern}")
        modules = _pattern(entries, "dynamic", pattern.removeprefix("+:"))
        rules.append(Rule(modules, own.flag("sym", symmetric), own.flag("desc_act", reordered) and not static))
    label = _gptq_label(entries, folder, matters=not (symmetric and all(rule.symmetric for rule in rules)))
    return Scheme(label or "gptq", symmetric, reordered=reordered, rules=tuple(rules), is_labelled=bool(label))


def _gptq_label(entries: JsonObject, folder: Path, matters: bool) -> str | None:
    """The convention for zero points, which either of two keys may name in either of two files."""
    older = folder / "quantize_config.json"
    label: str | None = None
    for place in (entries, JsonObject(read_optional_json(older), str(older))):
        for key in ("checkpoint_format", "format"):
            if (named := place.get(key) or label) not in (None, "gptq", "gptq_v2"):
                place.refuse(key, "only gptq and gptq_v2 are supported")
            if matters and label and named != label:
                place.refuse(key, f"this conflicts with {label} in {entries.origin}; keep the one that is true")
            label = label or named
    return label


def _pattern(entries: JsonObject, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        entries.refuse(key, f"{pattern!r:.60} is not a regular expression: {error}")


def _compressed(entries: JsonObject) -> Scheme:
    if entries.get("format") not in _COMPRESSED_FORMATS:
        entries.refuse("format", f"only {', '.join(_COMPRESSED_FORMATS)} are supported")
    if entries.get("transform_config"):
        entries.refuse("transform_config", "transforms are not supported")
    groups, blocks = entries.get("config_groups"), set()
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        entries.refuse("config_groups", "must map names to settings")
    for group in groups.values():
        weights = JsonObject(group.get("weights") or {"num_bits": 8}, entries.origin)
        if weights.get("num_bits") not in ((8,) if weights.get("type") == "float" else (4, 8)):
            weights.refuse("num_bits", "only 4- and 8-bit integers and FP8 are supported")
        blocks.add(_block(weights, "block_structure"))
    if len(blocks := blocks - {()}) > 1:
        entries.refuse("config_groups", "several sizes of block are not supported")
    return Scheme("compressed-tensors", block=blocks.pop() if blocks else (), rules=_targets(entries, groups))


def _targets(entries: JsonObject, groups: dict[str, Any]) -> tuple[Rule, ...]:
    """As in compressed-tensors, a module's name comes before a pattern, and that before a class such as Linear."""
    ranked = []
    for group in groups.values():
        if not group.get("weights"):
            continue
        weights = JsonObject(group["weights"], entries.origin)
        settings = weights.flag("symmetric", True), weights.get("actorder") in (True, "group", "dynamic")
        for target in map(str, group.get("targets") or []):
            if target.startswith("re:"):
                rank, pattern = 1, target.removeprefix("re:")
            else:
                rank, pattern = (2, "") if target == "Linear" else (0, re.escape(target) + "$")
            ranked.append((rank, target, Rule(_pattern(entries, "config_groups", pattern), *settings)))
    return tuple(rule for *_, rule in sorted(ranked, key=lambda each: each[:2]))


def _fp8(entries: JsonObject) -> Scheme:
    if entries.get("fmt", "e4m3") != "e4m3":
        entries.refuse("fmt", "only e4m3 is supported")
    return Scheme("fp8", block=_block(entries, "weight_block_size"))


def _block(entries: JsonObject, key: str) -> tuple[int, ...]:
    sizes = entries.get(key, [])
    if not isinstance(sizes, list) or len(sizes) not in (0, 2) or not all(type(n) is int and n > 0 for n in sizes):
        entries.refuse(key, "must be two whole numbers")
    return tuple(sizes)
