"""The parts of a message's content, as the SDKs, vLLM, transformers and qwen-vl-utils spell them.

A typed client sends every field of its struct, so a part is known by the fields that hold something.
"""

import re
from collections.abc import Mapping
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.options import whole

Part = dict[str, Any]

IMAGE_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_LOW_DETAIL_PIXELS = 512 * 512
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_THOUGHT_TYPES = ("thinking", "reasoning")
_IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")
_UNREADABLE_KEYS = ("video", "video_url", "audio", "audio_url", "input_audio", "file", "image_embeds", "audio_embeds")


class UnreadableError(InputError):
    """A kind of content that no model here can take."""

    def __init__(self, kind: object) -> None:
        self.kind = re.sub(r"\W", "", str(kind))[:40]
        super().__init__(f"{self.kind.removesuffix('_url')} is not supported; content must be text, or an image")


def is_given(value: Any) -> bool:
    """False for null, and for a struct that was left at its zero value."""
    if isinstance(value, Mapping):
        return any(map(is_given, value.values()))
    return bool(value) if isinstance(value, str | int | float | list | tuple) else value is not None


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def left_out(what: str, why: str) -> Part:
    """What the model reads in place of something that it cannot be shown."""
    return text_part(f"[{what} was left out here, because {why}.]")


def left_out_kind(error: UnreadableError) -> Part:
    return left_out(f"Content of type {error.kind}", "it cannot be read")


def read_part(given: Any) -> Part:
    """Its type becomes text, reasoning or image. An image has its source under `image`, beside any IMAGE_SIZES."""
    if isinstance(given, str):
        return text_part(given)
    if not isinstance(given, Mapping):
        raise InputError("content must be text, or a list of text parts and images")
    fields = {key: value for key, value in given.items() if is_given(value)}
    kind = fields.get("type")
    if unreadable := [key for key in _UNREADABLE_KEYS if key in fields]:
        raise UnreadableError(unreadable[0])
    if kind in _THOUGHT_TYPES:
        return {"type": "reasoning", "text": _text_under(fields, "thinking", "reasoning", "text")}
    source, text = _image_source(fields), _text_under(fields, "text", "refusal")
    if source is not None and kind in (None, *_IMAGE_TYPES, *_TEXT_TYPES):
        if text:
            raise InputError("a part has both text and an image; send each as a part of its own")
        return {"type": "image", "image": source, **image_sizes(fields)}
    if kind in _IMAGE_TYPES:
        raise InputError(f"content must be text parts and images, and this {kind} has no data; no file is kept")
    if text or (kind in (None, *_TEXT_TYPES) and any(isinstance(given.get(key), str) for key in ("text", "refusal"))):
        return text_part(text)
    if kind in (None, *_TEXT_TYPES):
        raise InputError("content must be text, or a list of text parts and images")
    raise UnreadableError(kind)


def image_sizes(part: Mapping[str, Any]) -> dict[str, int]:
    """Clients put them in the part, or inside its image_url."""
    inner = part.get("image_url")
    fields = {key: value for each in (inner, part) if isinstance(each, Mapping) for key, value in each.items() if value}
    sizes = {name: whole(fields[name]) for name in IMAGE_SIZES if name in fields}
    for name, size in sizes.items():
        if type(size) is not int or not 0 < size < 2**40:
            raise InputError(f"an image's {name} must be a whole number above 0")
    if ("resized_height" in sizes) != ("resized_width" in sizes):
        raise InputError("an image's resized_height and resized_width go together; give both")
    if sizes.get("min_pixels", 0) > sizes.get("max_pixels", 2**40):
        raise InputError("an image's min_pixels is above its max_pixels")
    return {"max_pixels": _LOW_DETAIL_PIXELS} if fields.get("detail") == "low" and not sizes else sizes


def _text_under(fields: Mapping[str, Any], *keys: str) -> str:
    if not isinstance(text := next((fields[key] for key in keys if key in fields), ""), str):
        raise InputError("content must be text, or a list of text parts and images")
    return text


def _image_source(fields: Mapping[str, Any]) -> Any:
    match fields:
        case {"source": {"type": "base64", "data": str(data)}} | {"base64": str(data)}:
            return data if data.startswith("data:") else f"data:;base64,{data}"
    sources = (fields.get(key) for key in (*_IMAGE_KEYS, "source"))
    return next(filter(is_given, (each.get("url") if isinstance(each, Mapping) else each for each in sources)), None)
