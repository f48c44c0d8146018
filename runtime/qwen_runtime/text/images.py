"""The images in a conversation: which of them the model sees, and where their tokens stand."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.holding import hold
from qwen_runtime.text.image_sources import content_of
from qwen_runtime.text.messages import Message, newest_question, settled
from qwen_runtime.text.parts import Part, left_out
from qwen_runtime.text.pictures import Picture, Scaling, decode, open_image

DEFAULT_IMAGE_TOKENS = 1024
MAX_IMAGES = 32
_DROPPED_TOGETHER = 8  # a drop changes the prompt from there on, and so loses the cache
_FEWEST_TOKENS = 4  # of an image whose size is given, as in qwen-vl-utils
_KEPT_BYTES = 2**27


@dataclass
class _Image:
    part: Part
    label: str
    is_past: bool
    note: Part | None = None  # which takes its place
    content: Any = None
    tokens: int = 0


class ImageReader:
    """Only with `opens_paths` can a prompt name a file."""

    def __init__(self, metadata: Metadata, tokens: int | None = None, opens_paths: bool = False) -> None:
        vision, self._opens_paths = metadata.vision, opens_paths
        self.pad_id, side = vision["pad_id"], vision["token_side"]
        most = min(vision["max_pixels"], (tokens or DEFAULT_IMAGE_TOKENS) * side**2)
        self.scaling = Scaling(side, min(vision["min_pixels"], most), most)
        self._kept: OrderedDict[tuple[bytes, Scaling], Picture] = OrderedDict()  # each turn sends all images again
        self._lock = threading.Lock()

    def measure(self, image: _Image) -> None:
        """From its header alone."""
        image.content = content_of(image.part["image"], image.label, self._opens_paths)
        opened = open_image(image.content, image.label)
        rows, columns = self._scaling_of(image).size(opened.height, opened.width)
        image.tokens = rows * columns

    def picture(self, image: _Image) -> Picture:
        scaling = self._scaling_of(image)
        if not isinstance(image.content, bytes):
            return decode(image.content, scaling, image.label)
        key = hashlib.sha256(image.content).digest(), scaling
        picture = self._kept.get(key) or decode(image.content, scaling, image.label)
        with self._lock:
            self._kept[key] = picture
            self._kept.move_to_end(key)
            while sum(each.pixels.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return picture

    def _scaling_of(self, image: _Image) -> Scaling:
        """A part may ask for any size within the limit."""
        part, (side, least, most, _) = image.part, self.scaling
        shape = (part["resized_height"], part["resized_width"]) if "resized_height" in part else None
        if (wanted := shape[0] * shape[1] if shape else part.get("min_pixels", 0)) > most:
            name = "resized_height and resized_width ask" if shape else "min_pixels asks"
            raise InputError(f"{image.label}: its {name} for {wanted} pixels, and image_tokens allows {most}")
        if shape:
            return Scaling(side, _FEWEST_TOKENS * side**2, 2 * most, shape)  # rounding may take it past the limit
        most = min(most, part.get("max_pixels", most))
        return Scaling(side, wanted or min(least, most), most)


class Images:
    """Those of one conversation. Only the newest question's can be refused; any other gives way to a note."""

    def __init__(self, messages: list[Message], reader: ImageReader | None, tell: Callable[[str], None]) -> None:
        self._messages, self._reader, self._tell = messages, reader, tell
        asked, self._images = newest_question(messages), list[_Image]()
        for index, message in enumerate(messages):
            for part in _images_in(message):
                source, number = part["image"], len(self._images) + 1
                label = str(source) if isinstance(source, os.PathLike) else f"image {number}"
                self._images.append(_Image(part, label, is_past=index != asked))
        if reader is not None:
            self._keep_the_newest()
        for image in self._shown():
            with self._or_left_out(image):
                if reader is None:
                    raise InputError("this model takes no images; Qwen3.5 and Qwen3-VL do, if exported with --images")
                reader.measure(image)

    def messages(self) -> list[Message]:
        """As a template takes them."""
        stand_ins = iter([image.note or {"type": "image"} for image in self._images])

        def bare(content: list[Part]) -> Any:
            return settled([next(stand_ins) if "image" in part else part for part in content])

        return [each | {"content": bare(each["content"])} if _images_in(each) else each for each in self._messages]

    def place(self, ids: list[int], check_room: Callable[[int], None]) -> tuple[list[int], dict[int, Picture]] | None:
        """The ids with a pad for each token of an image, and the images by their first pads. Limits come first.

        None if one has turned out to be damaged, and so has changed the messages.
        """
        if not (shown := self._shown()) or not (reader := self._reader):
            return ids, {}
        pads, tokens = [n for n, token in enumerate(ids) if token == reader.pad_id], sum(each.tokens for each in shown)
        if len(pads) != len(shown):
            raise InputError(f"the chat template left {len(pads)} places for images, and there are {len(shown)}")
        check_room(len(ids) - len(pads) + tokens)
        hold("pixels", 3 * tokens * reader.scaling.side**2)
        padded, pictures, done = [], {}, 0
        for pad, image in zip(pads, shown, strict=True):
            padded += ids[done:pad]
            with self._or_left_out(image):
                pictures[len(padded)] = reader.picture(image)
            padded, done = padded + [reader.pad_id] * image.tokens, pad + 1
        return (padded + ids[done:], pictures) if len(pictures) == len(shown) else None

    def _shown(self) -> list[_Image]:
        return [image for image in self._images if not image.note]

    def _keep_the_newest(self) -> None:
        past = [image for image in self._images if image.is_past]
        if (asked := len(self._images) - len(past)) > MAX_IMAGES:
            raise InputError(f"there are {asked} images, and the limit is {MAX_IMAGES}")
        over = max(0, len(self._images) - MAX_IMAGES)
        for image in past[: over + -over % _DROPPED_TOGETHER]:
            image.note = left_out("An image", "there are too many later ones")

    @contextmanager
    def _or_left_out(self, image: _Image) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not image.is_past:
                raise
            image.note = left_out(
                "An image", "it could not be read" if self._reader else "this model cannot see images"
            )
            self._tell(f"an image in a past turn or a tool's result is left out, and the model is told so: {error}")


def _images_in(message: Message) -> list[Part]:
    return [] if isinstance(message["content"], str) else [part for part in message["content"] if "image" in part]
