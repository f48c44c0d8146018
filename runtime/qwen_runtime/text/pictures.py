"""An image file, as people have it, to the pixels that the tower takes. Pillow is imported at the first one."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.errors import InputError

MAX_PIXELS = 2**26
MAX_ASPECT = 200
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to other programs


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # [height, width, 3]
    digest: bytes


class Scaling(NamedTuple):
    side: int  # of a token, in pixels
    least: int  # areas
    most: int

    def size(self, height: int, width: int) -> tuple[int, int]:
        """In tokens, as Qwen's processor rounds it."""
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


def decode(image: Any, scaling: Scaling, label: str) -> Picture:
    from PIL import Image, ImageOps

    if image.mode == "F":
        raise InputError(f"{label} has floating-point pixels, of no known range; save it in 8 or 16 bits")
    with _reading(label):
        upright = _as_rgb(ImageOps.exif_transpose(image))
    rows, columns = scaling.size(upright.height, upright.width)
    pixels = np.asarray(upright.resize((columns * scaling.side, rows * scaling.side), Image.Resampling.BICUBIC))
    return Picture(pixels, hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest())


def _as_rgb(image: Any) -> Any:
    """On white, where it is transparent."""
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to 255
        deep = np.asarray(image)
        grey = np.where(deep == image.info.get("transparency", -1), 255, deep.clip(0, 65535) >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{label} is cut short or damaged: {error}") from error
