"""A file of requests through the engine's slots, with the results in input order."""

import dataclasses
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qwen_runtime.cli.batch_input import Line, PipeLines, Record, read_lines
from qwen_runtime.cli.provenance import INPUT, KEY, Provenance, of_line
from qwen_runtime.cli.resume import EarlierResults
from qwen_runtime.engine.work import Work, first_error, have_ended
from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.reading import make_embeddings, make_relevances
from qwen_runtime.result import result_of

MAX_LINE_CHARACTERS = 2**23
_READ_AHEAD = 16  # lines per slot: one long answer must not leave the other slots idle


class StartedLine(NamedTuple):
    record: Record  # what is known before it runs
    works: Sequence[Work] = ()
    outcome: Callable[[], Record] = dict  # the rest, once they have

    def is_done(self) -> bool:
        return have_ended(self.works)


def run_batch(
    model: LoadedModel, path: Path, options: Mapping[str, Any], earlier: EarlierResults, made_from: Provenance
) -> int:
    from tqdm import tqdm  # a single prompt should not wait for this import

    def lines() -> Iterator[Line]:
        return earlier.skip(read_lines(path, MAX_LINE_CHARACTERS))

    earlier.check(made_from)
    done, failures = len(earlier.ids), earlier.failures
    total = done + sum(1 for _ in lines()) if path.is_file() else None  # a pipe can be read only once
    if total == 0:
        print(f"ort-generate: {path} has no requests", file=sys.stderr)
    feed = lines() if path.is_file() else PipeLines(lines(), model.engine.scheduler.max_slots)
    interval = 0.1 if sys.stderr.isatty() else 10
    for record in tqdm(_in_order(model, feed, options), initial=done, total=total, unit="line", mininterval=interval):
        if "error" in record:
            failures += 1
        own = record.pop(KEY)
        print(json.dumps(record | {KEY: own | made_from}), flush=True)
    if failures:
        print(f"ort-generate: error: {failures} of the lines failed; their records say why", file=sys.stderr)
    return int(failures > 0)


def _in_order(model: LoadedModel, lines: Iterator[Line], options: Mapping[str, Any]) -> Iterator[Record]:
    """Each record as soon as it and those before it are done, whether or not more input has come."""
    pending: deque[StartedLine] = deque()
    most = _READ_AHEAD * model.engine.scheduler.max_slots
    # Reading a file never waits, so its batch has the same schedule at every run.
    is_ready = lines.is_ready if isinstance(lines, PipeLines) else lambda: True
    for line in lines:
        pending.append(_start(model, line, options))
        while pending:
            model.engine.run_until(lambda: pending[0].is_done() or (len(pending) < most and is_ready()))
            if not pending[0].is_done():
                break
            yield _record_of(pending.popleft())
    while pending:
        model.engine.run_until(pending[0].is_done)
        yield _record_of(pending.popleft())


def _start(model: LoadedModel, line: Line, options: Mapping[str, Any]) -> StartedLine:
    record: Record = {"line": line.number, KEY: {INPUT: of_line(line)}}
    if line.error:
        return StartedLine(record | {"error": line.error})
    if "id" in line.fields:
        record["id"] = line.fields["id"]
    # Null means not given: a table that is saved as JSON Lines has every column in every line.
    fields = {name: value for name, value in line.fields.items() if value is not None and name != "id"}
    try:
        if model.metadata.task == Task.GENERATE:
            started = _generating(model, record, {**options, **fields})
        else:
            started = (_embedding if model.metadata.task == Task.EMBED else _reranking)(model, record, fields)
    except Exception as error:  # even one that no check foresaw must not cost the other lines
        return StartedLine(record | _failure(error))
    for work in started.works:
        model.engine.submit(work)
    return started


def _record_of(started: StartedLine) -> Record:
    error = first_error(started.works)
    return started.record | (_failure(error) if error else started.outcome())


def _failure(error: BaseException) -> Record:
    return {"error": str(error) if isinstance(error, QwenOnnxError) else f"{type(error).__name__}: {error}"}


def _generating(model: LoadedModel, record: Record, fields: Record) -> StartedLine:
    request = make_request(model, _take_one(fields, "prompt", "messages"), fields)
    return StartedLine(record, [request], lambda: dataclasses.asdict(result_of(request)))


def _embedding(model: LoadedModel, record: Record, fields: Record) -> StartedLine:
    given = _take_one(fields, "text", "input", "prompt")
    _check_known(fields, "instruction", "dimensions", "prompt_name", "truncate")
    [embedding] = make_embeddings(model, [given], **fields)
    return StartedLine(
        record, [embedding], lambda: {"embedding": embedding.vector.tolist(), "tokens": embedding.prompt_tokens}
    )


def _reranking(model: LoadedModel, record: Record, fields: Record) -> StartedLine:
    query, documents = _take_one(fields, "query"), _take_one(fields, "documents")
    _check_known(fields, "instruction", "truncate")
    relevances = make_relevances(model, query, documents, **fields)
    return StartedLine(record, relevances, lambda: {"scores": [relevance.score for relevance in relevances]})


def _take_one(fields: Record, *names: str) -> Any:
    if len(given := fields.keys() & names) != 1:
        quoted = " or ".join(f'"{name}"' for name in names)
        raise InputError(f"a line needs either {quoted}" if len(names) > 1 else f"a line needs {quoted}")
    return fields.pop(given.pop())


def _check_known(fields: Record, *names: str) -> None:
    if unknown := fields.keys() - names:
        raise InputError(f"unknown field {min(unknown)}; this model takes {', '.join(names)}")
