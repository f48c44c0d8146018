"""The lines of a batch, from a file or from a pipe that may stay open."""

import io
import json
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from queue import Queue
from typing import Any, NamedTuple

from qwen_runtime.errors import InputError

Record = dict[str, Any]


class Line(NamedTuple):
    number: int
    fields: Record
    error: str = ""  # why it has none


def read_lines(path: Path, limit: int) -> Iterator[Line]:
    """All but the blank ones. No more than `limit` characters of one are held."""
    with path.open("rb") as raw:
        # A bad byte of UTF-8 becomes a lone surrogate, which fails its line and no other.
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
        try:
            for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(limit)
                if len(text.removesuffix("\n")) > limit:
                    yield Line(number, {}, f"the line is longer than {limit} characters")
                elif (text := text.removeprefix("\ufeff")).strip():  # joined files each bring their mark
                    yield _parse(number, text)
        except UnicodeError as error:
            raise InputError(f"{path}: damaged UTF-16 text ({error}); save it as UTF-8") from error


class PipeLines(Iterator[Line]):
    """A thread waits for the writer, so that the lines which have come can run meanwhile."""

    def __init__(self, lines: Iterator[Line], ahead: int) -> None:
        self._arrived: Queue[Line | Exception] = Queue(ahead)
        threading.Thread(target=self._read, args=[lines], daemon=True).start()

    def is_ready(self) -> bool:
        return not self._arrived.empty()

    def __next__(self) -> Line:
        if isinstance(line := self._arrived.get(), Exception):
            raise line
        return line

    def _read(self, lines: Iterator[Line]) -> None:
        try:
            while True:
                self._arrived.put(next(lines))
        except Exception as error:  # StopIteration too
            self._arrived.put(error)


def _parse(number: int, text: str) -> Line:
    try:
        text.encode()
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except UnicodeError:
        return Line(number, {}, "not valid JSON in UTF-8; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        return Line(number, {}, f"not valid JSON in UTF-8: {error}; each line must hold one whole request")
    if isinstance(value, list) and any(isinstance(item, dict) and "role" not in item for item in value):
        return Line(number, {}, "a JSON array of requests; put each on a line of its own, as jq -c '.[]' does")
    return Line(number, value if isinstance(value, dict) else {"prompt": value})


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a number that JSON has")
    return number
