"""A quantized release's quantization_config. A layout that is not known is refused by name."""

from pathlib import Path
from typing import NamedTuple

from qwen_export.read.jsonfile import read_json, read_optional_json
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError

_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Scheme(NamedTuple):
    method: str  # awq, gptq, gptq_v2, compressed-tensors or fp8
    symmetric: bool = False
    block: tuple[int, ...] = ()  # rows and columns that share a scale, in FP8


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
    readers = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed, "fp8": _fp8}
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


def _gptq(entries: JsonObject) -> Scheme:
    key = "checkpoint_format" if entries.get("checkpoint_format") else "format"
    if (layout := entries.get(key, "gptq")) not in ("gptq", "gptq_v2"):
        entries.refuse(key, "only gptq and gptq_v2 are supported")
    if entries.get("bits") not in (4, 8):
        entries.refuse("bits", "only 4 and 8 are supported")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if entries.get(key):
            entries.refuse(key, "this is not supported")
    return Scheme(layout, entries.flag("sym", True) and not entries.get("dynamic"))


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
    return Scheme("compressed-tensors", block=blocks.pop() if blocks else ())


def _fp8(entries: JsonObject) -> Scheme:
    if entries.get("fmt", "e4m3") != "e4m3":
        entries.refuse("fmt", "only e4m3 is supported")
    return Scheme("fp8", block=_block(entries, "weight_block_size"))


def _block(entries: JsonObject, key: str) -> tuple[int, ...]:
    sizes = entries.get(key, [])
    if not isinstance(sizes, list) or len(sizes) not in (0, 2) or not all(type(n) is int and n > 0 for n in sizes):
        entries.refuse(key, "must be two whole numbers")
    return tuple(sizes)
