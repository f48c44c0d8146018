"""The images in a conversation: where each comes from, and where its tokens stand."""

import base64
import binascii
import hashlib
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text.messages import Message
from qwen_runtime.text.pictures import Picture, Scaling, decode, open_image

DEFAULT_IMAGE_TOKENS = 1024
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 2**25
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_KEPT_BYTES = 2**27


def take_images(messages: list[Message]) -> tuple[list[Message], list[Any]]:
    """The messages as a template takes them, and the source of each image."""
    mixed = [message for message in messages if isinstance(message["content"], list)]
    sources = [part["image"] for message in mixed for part in message["content"] if "image" in part]
    if len(sources) > MAX_IMAGES:
        raise InputError(f"there are {len(sources)} images, and the limit is {MAX_IMAGES}")

    def bare(content: Any) -> Any:
        return (
            content
            if isinstance(content, str)
            else [{"type": "image"} if "image" in part else part for part in content]
        )

    return [message | {"content": bare(message["content"])} for message in messages], sources


class ImageReader:
    """Only with `opens_paths` can a prompt name a file."""

    def __init__(self, metadata: Metadata, tokens: int | None = None, opens_paths: bool = False) -> None:
        vision, self._opens_paths = metadata.vision, opens_paths
        self.pad_id, side = vision["pad_id"], vision["token_side"]
        most = min(vision["max_pixels"], (tokens or DEFAULT_IMAGE_TOKENS) * side**2)
        self.scaling = Scaling(side, min(vision["min_pixels"], most), most)
        self._kept: OrderedDict[bytes, Picture] = OrderedDict()  # each turn sends all images again
        self._lock = threading.Lock()

    def place(
        self, ids: list[int], sources: list[Any], check_room: Callable[[int], None]
    ) -> tuple[list[int], dict[int, Picture]]:
        """The ids with a pad for each token of an image, and the images by their first pads. Limits come first."""
        pads = [index for index, token in enumerate(ids) if token == self.pad_id]
        if len(pads) != len(sources):
            raise InputError(f"the chat template left {len(pads)} places for images, and there are {len(sources)}")
        labels = [
            str(source) if isinstance(source, os.PathLike) else f"image {n}" for n, source in enumerate(sources, 1)
        ]
        contents = list(map(self._content, sources, labels))
        images = list(map(open_image, contents, labels))
        counts = [
            rows * columns for rows, columns in (self.scaling.size(image.height, image.width) for image in images)
        ]
        check_room(len(ids) - len(pads) + sum(counts))
        padded, pictures, done = [], {}, 0
        for pad, content, label, count in zip(pads, contents, labels, counts, strict=True):
            padded += ids[done:pad]
            pictures[len(padded)] = self._picture(content, label)
            padded, done = padded + [self.pad_id] * count, pad + 1
        return padded + ids[done:], pictures

    def _content(self, source: Any, label: str) -> Any:
        if isinstance(source, str) and (start := _DATA_URL.match(source)):
            _check_bytes((len(source) - start.end()) * 3 // 4 - 2, label)
            try:
                source = base64.b64decode("".join(source[start.end() :].split()), validate=True)
            except (binascii.Error, ValueError) as error:
                raise InputError(f"{label} is not valid base64, or is cut short: {error}") from error
        elif isinstance(source, str | os.PathLike):
            if not self._opens_paths or re.match(r"(?i)(https?|ftp|data):", str(source)):
                wanted = "a path, bytes or a base64 data URL" if self._opens_paths else "base64, in a data URL"
                raise InputError(
                    f"{label} must be {wanted}; no URL is fetched"
                    + ("" if self._opens_paths else " and no path is opened")
                )
            try:
                with Path(source).expanduser().open("rb") as file:
                    source = file.read(MAX_IMAGE_BYTES + 1)
            except (OSError, ValueError) as error:
                raise InputError(f"{str(source)[:200]}: {getattr(error, 'strerror', error)}") from error
        if isinstance(source, bytes | bytearray | memoryview):
            _check_bytes(len(source := bytes(source)), label)
        return source

    def _picture(self, content: Any, label: str) -> Picture:
        """Opened anew, so that the whole-size pixels of one image are let go before the next is decoded."""
        if not isinstance(content, bytes):
            return decode(content, self.scaling, label)
        key = hashlib.sha256(content).digest()
        picture = self._kept.get(key) or decode(open_image(content, label), self.scaling, label)
        with self._lock:
            self._kept[key] = picture
            self._kept.move_to_end(key)
            while sum(each.pixels.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return picture


def _check_bytes(size: int, label: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(f"{label} is larger than the limit of {MAX_IMAGE_BYTES} bytes")
