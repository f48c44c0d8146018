"""A file of prompts through the engine's slots, with the results in input order."""

import dataclasses
import json
import math
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qwen_runtime.engine.request import Request
from qwen_runtime.errors import InputError
from qwen_runtime.format.textfile import open_json
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.result import result_of

MAX_LINE_CHARACTERS = 2**23
_READ_AHEAD = 16  # lines per slot: one long answer must not leave the other slots idle

Job = tuple[dict[str, Any], Request | None]


def run_batch(model: LoadedModel, path: Path, options: Mapping[str, Any]) -> int:
    from tqdm import tqdm  # a single prompt should not wait for this import

    total = sum(1 for _ in _lines(path)) if path.is_file() else None  # a pipe can be read only once
    jobs = (_start(model, number, line, options) for number, line in _lines(path))
    failures = 0
    interval = 0.1 if sys.stderr.isatty() else 10
    for record in tqdm(_in_order(model, jobs), total=total, unit="line", mininterval=interval):
        failures += "error" in record
        print(json.dumps(record), flush=True)
    if failures:
        print(f"ort-generate: error: {failures} of the lines failed; their records say why", file=sys.stderr)
    return int(failures > 0)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Bad bytes are kept as surrogates, so that they spoil no other line. An overlong line is cut past the limit."""
    with open_json(path, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE_CHARACTERS)
                if (line := line.removeprefix("\ufeff")).strip():  # joined files each bring their mark
                    yield number, line
        except UnicodeError as error:
            raise InputError(f"{path}: not valid UTF-16; save it as UTF-8") from error


def _start(model: LoadedModel, number: int, line: str, options: Mapping[str, Any]) -> Job:
    record: dict[str, Any] = {"line": number}
    try:
        fields = _parse(line)
        if "id" in fields:
            record["id"] = fields.pop("id")
        if ("prompt" in fields) == ("messages" in fields):
            raise InputError('a line needs either "prompt" or "messages"')
        request = model.request(fields.pop("prompt" if "prompt" in fields else "messages"), {**options, **fields})
    except InputError as error:
        return record | {"error": str(error)}, None
    model.engine.submit(request)
    return record, request


def _parse(line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(f"the line is longer than {MAX_LINE_CHARACTERS} characters")
    try:
        line.encode()
        value = json.loads(line, parse_constant=_finite, parse_float=_finite)
    except UnicodeError as error:
        raise InputError("not valid JSON in UTF-8; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON in UTF-8: {error}; each line must hold one whole request") from error
    return value if isinstance(value, dict) else {"prompt": value}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON has")
    return number


def _in_order(model: LoadedModel, jobs: Iterator[Job]) -> Iterator[dict[str, Any]]:
    pending: deque[Job] = deque()
    for job in jobs:
        pending.append(job)
        while pending and (_is_done(pending[0][1]) or len(pending) >= _READ_AHEAD * model.engine.scheduler.max_slots):
            yield _finish(model, *pending.popleft())
    while pending:
        yield _finish(model, *pending.popleft())


def _is_done(request: Request | None) -> bool:
    return request is None or request.finish_reason is not None


def _finish(model: LoadedModel, record: dict[str, Any], request: Request | None) -> dict[str, Any]:
    if request is None:
        return record
    model.engine.run_until(lambda: request.finish_reason)
    if request.error is not None:
        return record | {"error": str(request.error)}
    return record | dataclasses.asdict(result_of(request, request.pieces))
