"""An image file, as people have it, to the pixels that the tower takes. Pillow is imported at the first one."""

import hashlib
import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.errors import InputError
from qwen_runtime.system.memory import return_freed_memory

MAX_PIXELS = 2**26
MAX_ASPECT = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to other programs
_ORIENTATION, _BITS_PER_SAMPLE = 274, 258  # tags of EXIF and TIFF
# For each of EXIF's orientations, what sets the picture upright.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_one_at_whole_size = threading.Lock()  # a file of a megabyte can take hundreds once it is decoded


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # [height, width, 3]
    digest: bytes


class Scaling(NamedTuple):
    side: int  # of a token, in pixels
    least: int  # areas
    most: int
    shape: tuple[int, int] | None = None  # the height and width to take every image for

    def size(self, height: int, width: int) -> tuple[int, int]:
        """In tokens, as Qwen's processor rounds it."""
        height, width = self.shape or (height, width)
        rows, columns = round(height / self.side), round(width / self.side)
        if rows * columns * self.side**2 > self.most:
            factor = math.sqrt(height * width / self.most)
            rows, columns = (max(1, math.floor(each / factor / self.side)) for each in (height, width))
        elif rows * columns * self.side**2 < self.least:
            factor = math.sqrt(self.least / (height * width))
            rows, columns = (math.ceil(each * factor / self.side) for each in (height, width))
        return rows, columns


def open_image(content: Any, label: str) -> Any:
    """Bytes, of which only the header is read, or Pillow's own image. Its size is within the limits."""
    try:
        from PIL import Image
    except ImportError as error:
        raise InputError('images need Pillow: pip install "./runtime[images]"') from error
    if not isinstance(content, bytes | Image.Image):
        raise InputError(f"{label} must be a path, bytes, a data URL or a Pillow image, not {type(content).__name__}")
    with _reading(label):
        image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
    shorter, longer = sorted(image.size)
    if shorter * longer > MAX_PIXELS:
        raise InputError(f"{label} has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS} in all")
    if not 0 < longer <= MAX_ASPECT * shorter:
        raise InputError(
            f"{label} is {image.width} x {image.height}; a side may be at most {MAX_ASPECT} times the other"
        )
    return image


def decode(content: Any, scaling: Scaling, label: str) -> Picture:
    with _one_at_whole_size, _reading(label):
        try:
            pixels = np.asarray(_scaled(open_image(content, label), scaling, label))
        finally:
            return_freed_memory()  # or each thread's allocator would keep as much as its largest image took
    return Picture(pixels, hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest())


def _scaled(image: Any, scaling: Scaling, label: str) -> Any:
    from PIL import Image

    image.load()  # first, since a TIFF turns itself as it loads
    turn = None
    with suppress(Exception):  # a viewer shows a picture whose EXIF is malformed, and Pillow raises anything there
        turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    image = _as_rgb(image, label)
    if turn:
        image = image.transpose(Image.Transpose[turn])
    rows, columns = scaling.size(image.height, image.width)
    return image.resize((columns * scaling.side, rows * scaling.side), Image.Resampling.BICUBIC)


def _as_rgb(image: Any, label: str) -> Any:
    """On white, where it is transparent."""
    from PIL import Image

    if image.mode == "F":
        raise InputError(f"{label} has floating-point pixels, of no known range; save it in 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip deep greys to 255
        image = Image.fromarray(_grey_levels(image, label))
    if image.mode == "La":  # which converts to nothing else
        image = image.convert("LA")
    if image.has_transparency_data:
        image, white = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_levels(image: Any, label: str) -> NDArray[np.uint8]:
    deep, bits = np.asarray(image), min(16, getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])[0])
    if deep.min() < 0 or deep.max() >= 2**16:
        raise InputError(f"{label} has 32-bit or signed pixels, of no known range; save it in 8 or 16 bits")
    if image.mode == "I" and deep.max() < 256:  # Pillow's 32-bit mode has no range of its own
        bits = 8
    grey: NDArray[np.uint8] = (deep >> (bits - 8)).astype(np.uint8)
    grey[deep == image.info.get("transparency", -1)] = 255
    return grey


@contextmanager
def _reading(label: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{label} has over {MAX_PIXELS} pixels, which is the limit") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{label} is not a JPEG, PNG, WebP, GIF, BMP or TIFF, or is cut short; video and HEIC are not supported"
        ) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"{label} is cut short or damaged: {error}") from error
