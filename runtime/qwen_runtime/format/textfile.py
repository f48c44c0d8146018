"""Read the text files that users hand in."""

import io
import json
import sys
from pathlib import Path
from typing import TextIO

from qwen_runtime.errors import InputError


def read_text(path: Path | None, limit: int = -1) -> str:
    """Up to `limit` characters of a UTF-8 file, or of standard input, with any line ends as \\n."""
    name = path or "standard input"
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", closefd=path is not None) as file:
            text = file.read(limit)
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name}: has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    return text


def open_json(path: Path, errors: str = "strict") -> TextIO:
    """JSON is UTF-8 or UTF-16, which its first bytes tell apart. Any line ends read as \\n."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)


def read_json_text(path: Path, limit: int | None = None) -> str:
    try:
        with open_json(path) as file:
            text = file.read(-1 if limit is None else limit + 1)
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    if limit is not None and len(text) > limit:
        raise InputError(f"{path}: longer than the limit of {limit} characters")
    return text
