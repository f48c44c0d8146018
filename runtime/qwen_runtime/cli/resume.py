"""Go on with a batch whose results are appended to a file. That file is the only record of what is done."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from qwen_runtime.cli import output_file
from qwen_runtime.cli.batch_input import Line
from qwen_runtime.cli.provenance import INPUT, KEY, Provenance, of_line
from qwen_runtime.errors import InputError

_RECORD_START = b'{"line": '
_START_OVER = "send the results to a new file"


class EarlierResults:
    """The lines that need no run."""

    def __init__(self) -> None:
        self.ids: dict[int, Any] = {}  # by line number
        self.made_from: dict[int, Provenance] = {}  # likewise, for the records that say
        self.failures = 0

    def check(self, batch: Provenance) -> None:
        """Refuses results of another model, or of other flags."""
        for number, then in self.made_from.items():
            if changed := sorted(name for name in {*then, *batch} - {INPUT} if then.get(name) != batch.get(name)):
                names = " and ".join("the model or its template" if name == "model" else name for name in changed)
                raise InputError(f"cannot resume: {names} changed since line {number} ran; {_START_OVER}")

    def skip(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines with no result. Refuses results that are seen to be another input's."""
        unmatched = dict(self.ids)
        for line in lines:
            if line.number not in unmatched:
                yield line
            elif (then := unmatched.pop(line.number)) != (now := line.fields.get("id")):
                raise _another_input(f"line {line.number} had the id {then!r:.60} and now has {now!r:.60}")
            elif (then := self.made_from.get(line.number)) and then.get(INPUT) != of_line(line):
                words = f"line {line.number} of the input changed since it ran; delete its record, or {_START_OVER}"
                raise InputError(f"cannot resume: {words}")
        if unmatched:
            raise _another_input(f"there is one for line {min(unmatched)}, where this input has no request")


@contextmanager
def earlier_results(resume: bool) -> Iterator[EarlierResults]:
    """Those in the file behind standard output, which stays locked against another run that would double them."""
    output = output_file.reopen()
    if output is None:
        if resume:
            raise InputError("--resume reads the results so far from the file that they go to: add >> FILE")
        yield EarlierResults()
        return
    with output:
        if not output_file.lock(output, exclusive=resume):  # plain batches may share a file
            raise InputError("another batch is still writing to this file of results")
        yield _take_over(output) if resume else EarlierResults()


def _take_over(output: BinaryIO) -> EarlierResults:
    """Read the results, and leave standard output at the end of the last whole one."""
    earlier, end, descriptor = EarlierResults(), 0, sys.stdout.fileno()
    for number, text in enumerate(output, 1):
        # A kill can cut the last record anywhere, and a power cut can leave zeros in its place.
        if not text.endswith(b"\n") and _RECORD_START.startswith(text.rstrip(b"\0")[: len(_RECORD_START)]):
            os.ftruncate(descriptor, end)
            break
        if text.strip():
            record = _record(text, number)
            if record["line"] in earlier.ids:
                raise _another_input(f"there are two for line {record['line']}")
            earlier.ids[record["line"]] = record.get("id")
            if isinstance(record.get(KEY), dict):
                earlier.made_from[record["line"]] = record[KEY]
            if "error" in record:
                earlier.failures += 1
        end += len(text)
    os.lseek(descriptor, 0, os.SEEK_END)
    if not end and output_file.was_emptied():
        print("ort-generate: nothing to resume: > empties the file of results, and >> keeps it", file=sys.stderr)
    return earlier


def _record(text: bytes, number: int) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if text.endswith(b"\n") and isinstance(record := json.loads(text), dict) and type(record.get("line")) is int:
            return record
    raise InputError(f"cannot resume: line {number} of the output file is not a batch's result; remove that line")


def _another_input(sign: str) -> InputError:
    return InputError(f"cannot resume: the results so far are not of this input alone: {sign}")
