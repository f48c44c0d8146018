"""Read the text files that users hand in."""

import sys
from pathlib import Path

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
