"""A file of requests through the engine's slots, with the results in input order."""

import dataclasses
import json
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qwen_runtime.engine.work import Work
from qwen_runtime.errors import InputError
from qwen_runtime.format.textfile import open_json
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.result import result_of

MAX_LINE_CHARACTERS = 2**23
_READ_AHEAD = 16  # lines per slot: one long answer must not leave the other slots idle

Record = dict[str, Any]


class Job(NamedTuple):
    record: Record  # what is known before it runs
    works: Sequence[Work] = ()
    outcome: Callable[[], Record] = dict  # the rest, once they have

    def is_done(self) -> bool:
        return all(work.finish_reason for work in self.works)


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
    record: Record = {"line": number}
    try:
        fields = _parse(line)
        if "id" in fields:
            record["id"] = fields.pop("id")
        if model.metadata.task == "generate":
            job = _generating(model, record, {**options, **fields})
        else:
            job = (_embedding if model.metadata.task == "embed" else _reranking)(model, record, fields)
    except InputError as error:
        return Job(record | {"error": str(error)})
    for work in job.works:
        model.engine.submit(work)
    return job


def _generating(model: LoadedModel, record: Record, fields: Record) -> Job:
    request = model.request(_take_one(fields, "prompt", "messages"), fields)
    return Job(record, [request], lambda: dataclasses.asdict(result_of(request, request.pieces)))


def _embedding(model: LoadedModel, record: Record, fields: Record) -> Job:
    given = _take_one(fields, "text", "input", "prompt")
    _check_known(fields, "instruction", "dimensions", "prompt_name", "truncate")
    [embedding] = model.embeddings([given], **fields)
    return Job(record, [embedding], lambda: {"embedding": embedding.vector.tolist(), "tokens": embedding.prompt_tokens})


def _reranking(model: LoadedModel, record: Record, fields: Record) -> Job:
    query, documents = _take_one(fields, "query"), _take_one(fields, "documents")
    _check_known(fields, "instruction", "truncate")
    relevances = model.relevances(query, documents, **fields)
    return Job(record, relevances, lambda: {"scores": [relevance.score for relevance in relevances]})


def _take_one(fields: Record, *names: str) -> Any:
    if len(given := fields.keys() & names) != 1:
        raise InputError("a line needs " + "either " * (len(names) > 1) + " or ".join(f'"{name}"' for name in names))
    return fields.pop(given.pop())


def _check_known(fields: Record, *names: str) -> None:
    if unknown := fields.keys() - names:
        raise InputError(f"unknown field {min(unknown)}; this model takes {', '.join(names)}")


def _parse(line: str) -> Record:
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


def _in_order(model: LoadedModel, jobs: Iterator[Job]) -> Iterator[Record]:
    pending: deque[Job] = deque()
    for job in jobs:
        pending.append(job)
        while pending and (pending[0].is_done() or len(pending) >= _READ_AHEAD * model.engine.scheduler.max_slots):
            yield _finish(model, pending.popleft())
    while pending:
        yield _finish(model, pending.popleft())


def _finish(model: LoadedModel, job: Job) -> Record:
    model.engine.run_until(job.is_done)
    error = next((work.error for work in job.works if work.error), None)
    return job.record | ({"error": str(error)} if error else job.outcome())
