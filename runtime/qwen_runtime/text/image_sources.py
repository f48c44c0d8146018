"""From what a message gives for an image to its file's bytes."""

import base64
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from qwen_runtime.errors import InputError

MAX_IMAGE_BYTES = 2**25
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def content_of(source: Any, label: str, opens_paths: bool) -> Any:
    """Bytes, or the source itself if it is no URL, path or buffer."""
    if isinstance(source, str) and (start := _DATA_URL.match(source)):
        source = _from_base64(source[start.end() :], label)
    elif isinstance(source, str | os.PathLike):
        if not opens_paths:
            raise InputError(f"{label} must be base64, in a data URL; no URL is fetched and no path is opened")
        if re.match(r"(?i)(https?|ftp|data):", str(source)):
            raise InputError(f"{label} must be a path, bytes or a base64 data URL; no URL is fetched")
        source = _from_file(str(source))
    if isinstance(source, bytes | bytearray | memoryview):
        source = bytes(source)
        _check_bytes(len(source), label)
    return source


def _from_base64(text: str, label: str) -> bytes:
    """Clients also wrap its lines, escape it, use the alphabet for URLs, and leave out the padding."""
    digits = "".join(unquote(text).split()).rstrip("=")
    _check_bytes(len(digits) * 3 // 4, label)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise InputError(f"{label} is not valid base64, or is cut short: {error}") from error


def _from_file(name: str) -> bytes:
    path = name.removeprefix("file://")
    if path != name and not os.path.exists(path):  # qwen-vl-utils takes a plain path there, and a true URL is escaped
        path = unquote(path)
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{name[:200]}: {getattr(error, 'strerror', error)}") from error


def _check_bytes(size: int, label: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(f"{label} is larger than the limit of {MAX_IMAGE_BYTES} bytes")
