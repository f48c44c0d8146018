"""Which buffer holds which recurrent state. Touches no tensors.

A state cannot be cut back, so a step never changes one: it reads a buffer and writes another. Whatever was read can
then stay as a snapshot at no cost, and a step that is not kept, such as a wrong draft, just leaves the old one current.
"""

from collections import Counter
from dataclasses import dataclass

from qwen_runtime.backend.base import Sequence

BLANK = 0  # the buffer of zeros that every sequence starts from; it is never written
PER_SEQUENCE = 2
PER_SLOT = 4  # with a snapshot of a conversation's prompt, and one of its answer
_PROMPT_SUFFIX = 6  # tokens, such as a think block's opening, that a template drops from the turns that are past
_WORTH_A_PASS = 16  # tokens
_LONGEST_GAP = 1024  # tokens of a prompt between snapshots


@dataclass(eq=False)
class _Snapshot:
    tokens: list[int]
    buffer: int


@dataclass
class _Running:
    current: int
    written: int | None = None  # by its last span
    span_length: int = 0


class StatePool:
    def __init__(self, size: int) -> None:
        """Buffers 1 to `size` are its own."""
        self._size = size
        self._free = list(range(size, 0, -1))
        self._holders = Counter[int]()
        self._snapshots: list[_Snapshot] = []  # least recently used first
        self._running: dict[Sequence, _Running] = {}

    @property
    def is_full(self) -> bool:
        return PER_SEQUENCE * (len(self._running) + 1) > self._size

    def resumable(self, tokens: list[int], known: int) -> int:
        """The longest start of these tokens that has a snapshot, up to the `known` that have keys and values."""
        starts = (each.tokens for each in self._snapshots if len(each.tokens) <= known)
        return max((len(start) for start in starts if tokens[: len(start)] == start), default=0)

    def open(self, sequence: Sequence, tokens: list[int], known: int) -> None:
        """It has cached what is resumable. Its prompt will pause wherever another is likely to part from it."""
        start, buffer = len(sequence.cached), BLANK
        if snapshot := self._find(sequence.cached):
            self._snapshots.remove(snapshot)
            self._snapshots.append(snapshot)
            buffer = snapshot.buffer
        self._holders[buffer] += 1
        self._running[sequence] = _Running(buffer)
        last = len(tokens) - _PROMPT_SUFFIX
        parting = [known] if start + _WORTH_A_PASS <= known <= last - _WORTH_A_PASS else []
        pauses = {*range(_LONGEST_GAP, last, _LONGEST_GAP), *parting, last}
        sequence.pauses = sorted(pause for pause in pauses if pause > start)

    def for_span(self, sequence: Sequence, length: int) -> tuple[int, int]:
        """The buffer to read, and the one to write."""
        running = self._running[sequence]
        if running.written is None:
            running.written = self._take()
        running.span_length = length
        return running.current, running.written

    def commit(self, sequence: Sequence, tokens: list[int]) -> bool:
        """False if these are not all of its last span, which must then be fed again."""
        running = self._running[sequence]
        if running.written is None or len(tokens) != running.span_length:
            return False
        self._release(running.current)
        running.current, running.written = running.written, None
        if sequence.pauses and len(sequence.cached) + len(tokens) >= sequence.pauses[0]:
            del sequence.pauses[0]
            self._remember(sequence.cached + tokens, running.current)
        return True

    def close(self, sequence: Sequence, forget: bool) -> None:
        running = self._running.pop(sequence)
        if sequence.cached and not forget:
            self._remember(list(sequence.cached), running.current)
        for buffer in (running.current, running.written or BLANK):
            self._release(buffer)

    def _find(self, tokens: list[int]) -> _Snapshot | None:
        return next((each for each in self._snapshots if each.tokens == tokens), None)

    def _remember(self, tokens: list[int], buffer: int) -> None:
        if not self._find(tokens):
            self._snapshots.append(_Snapshot(tokens, buffer))
            self._holders[buffer] += 1

    def _take(self) -> int:
        while not self._free:
            self._release(self._snapshots.pop(0).buffer)
        self._holders[buffer := self._free.pop()] = 1
        return buffer

    def _release(self, buffer: int) -> None:
        self._holders[buffer] -= 1
        if buffer != BLANK and self._holders[buffer] == 0:
            self._free.append(buffer)
