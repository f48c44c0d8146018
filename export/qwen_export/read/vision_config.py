"""A vision tower's settings, from config.json and the image processor's file."""

import math
from collections.abc import Iterator
from pathlib import Path

from qwen_export.model.config import Config, Vision
from qwen_export.read.families import FAMILIES
from qwen_export.read.jsonfile import is_present, read_json, read_optional_json
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task

# transformers' defaults, which for the processor are those of Qwen2-VL.
_MEAN, _DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_LEAST_PIXELS, _MOST_PIXELS, _BICUBIC = 56 * 56, 28 * 28 * 1280, 3


def read_vision(folders: list[Path], config: Config) -> Vision:
    """The last folder is the model's. An adapter's, before it, may have a processor of its own."""
    folder = folders[-1]
    outer = JsonObject(read_json(folder / "config.json"), str(folder / "config.json"))
    if not FAMILIES[config.family].sections or config.task != Task.GENERATE:
        raise InputError(
            f"--images is for generators of Qwen3.5 and Qwen3-VL, not {config.family} made to {config.task}"
        )
    if not config.rope.sections:
        raise InputError(f"{outer.origin}: images need an mrope_section of three numbers, and mrope_interleaved true")
    tower, is_vl, processor = _inner(outer, "vision_config"), config.family == "qwen3_vl", _processor(folders)
    for key, allowed in (("hidden_act", "gelu_pytorch_tanh"), ("in_channels", 3)):
        if tower.get(key, allowed) != allowed:
            tower.refuse(key, f"only {allowed} is supported")
    if tower.count("out_hidden_size", 3584) != config.hidden_size:
        tower.refuse("out_hidden_size", f"must be the text model's hidden_size, {config.hidden_size}")
    depth, width = tower.count("depth", 27), tower.count("hidden_size", 1152)
    if width % (4 * (heads := tower.count("num_heads", 16))):
        tower.refuse("num_heads", "must leave heads whose size is a multiple of 4")
    if (side := math.isqrt(positions := tower.count("num_position_embeddings", 2304))) ** 2 != positions:
        tower.refuse("num_position_embeddings", "must be a square")
    deep = tower.get("deepstack_visual_indexes", [8, 16, 24]) if is_vl else []
    if not isinstance(deep, list) or sorted({*deep} & {*range(depth)}) != deep or len(deep) >= config.layers:
        tower.refuse("deepstack_visual_indexes", "must list blocks in order, and fewer than the text model has layers")
    rope = _inner(tower, "rope_parameters", {})
    if rope.get("rope_type", "axial") not in ("axial", "default"):
        rope.refuse("rope_type", "only axial is supported")
    sizes = {}
    for own, theirs, default in [
        ("patch_size", "patch_size", 16),
        ("spatial_merge_size", "merge_size", 2),
        ("temporal_patch_size", "temporal_patch_size", 2),
    ]:
        sizes[own] = tower.count(own, default)
        if processor.count(theirs, sizes[own]) != sizes[own]:
            processor.refuse(theirs, f"must be the tower's {own}, {sizes[own]}")
    areas = _inner(processor, "size", {})
    return Vision(
        depth=depth,
        width=width,
        heads=heads,
        inner_size=tower.count("intermediate_size", 4304),
        patch=sizes["patch_size"],
        merge=sizes["spatial_merge_size"],
        frames=sizes["temporal_patch_size"],
        table_side=side,
        rope_base=rope.positive("rope_theta", 10000),
        deep_blocks=tuple(deep),
        mean=_in_levels(processor, "image_mean", _MEAN),
        deviation=_in_levels(processor, "image_std", _DEVIATION),
        pad_id=outer.count("image_token_id", 151655 if is_vl else 248056, least=0),
        min_pixels=processor.count(
            "min_pixels", areas.count("shortest_edge", areas.count("min_pixels", _LEAST_PIXELS))
        ),
        max_pixels=processor.count("max_pixels", areas.count("longest_edge", areas.count("max_pixels", _MOST_PIXELS))),
    )


def _saved_processors(folders: list[Path]) -> Iterator[JsonObject]:
    """transformers 5 saves it inside the whole processor's file, which then wins."""
    for folder in folders:
        whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
        if "image_processor" in (saved := read_optional_json(whole)):
            yield _inner(JsonObject(saved, str(whole)), "image_processor")
        elif is_present(own):
            yield JsonObject(read_json(own), str(own))


def _processor(folders: list[Path]) -> JsonObject:
    if (processor := next(_saved_processors(folders), None)) is None:
        own = folders[-1] / "preprocessor_config.json"
        raise InputError(f"{own}: missing; it says how to prepare an image, so copy it from the base model")
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if not processor.flag(key, True):
            processor.refuse(key, "only true is supported")
    if processor.get("resample", _BICUBIC) != _BICUBIC:
        processor.refuse("resample", f"only {_BICUBIC}, which is bicubic, is supported")
    return processor


def _in_levels(processor: JsonObject, key: str, default: list[float]) -> tuple[float, ...]:
    """Out of 255."""
    given = processor.get(key, default)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and (value or key == "image_mean") for value in values):
        processor.refuse(key, "must be a number for each colour")
    return tuple(value / processor.positive("rescale_factor", 1 / 255) for value in values)


def _inner(outer: JsonObject, key: str, default: dict[str, object] | None = None) -> JsonObject:
    if not isinstance(value := outer.get(key, default), dict):
        outer.refuse(key, "images need an object here")
    return JsonObject(value, f"{outer.origin}: {key}")
