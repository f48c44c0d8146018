"""Which buffer holds which recurrent state.

A state cannot be cut back, so a step never changes one: it reads a buffer and writes another. Whatever was read can
then stay as a snapshot at no cost, and a step that is not kept just leaves the old one current.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from qwen_runtime.cache.base import Claim, Key, chain
from qwen_runtime.cache.budget import STATES_PER_SEQUENCE
from qwen_runtime.cache.store import Store

BLANK = 0  # the buffer of zeros that every sequence starts from; it is never written
_WORTH_A_PASS = 16  # tokens
_LONGEST_GAP = 1024  # tokens of a prompt between snapshots


class _Snapshot(NamedTuple):
    length: int
    buffer: int


@dataclass
class _Live:
    current: int
    marked: list[Key]  # the snapshots that serve its marks
    written: int = BLANK  # by its last span, if that is not committed
    made: list[Key] = field(default_factory=list)  # the snapshots that it has left


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store, self._buffers = store, frozenset(range(1, store.state_count + 1))
        self._offered: dict[Key, _Snapshot] = {}  # least recently used first
        self._live: dict[Claim, _Live] = {}

    @property
    def is_full(self) -> bool:
        return STATES_PER_SEQUENCE * (len(self._live) + 1) > len(self._buffers)

    def resumable(self, claim: Claim, tokens: list[int], most: int) -> int:
        """The longest start of these tokens that it can go on from."""
        key = self._nearest(claim, tokens, most)
        return self._offered[key].length if key else 0

    def open(self, claim: Claim, tokens: list[int], found: int) -> None:
        """Its prompt will pause at its marks, now and then, and where another has been seen to part from it."""
        start, end = len(claim.tokens), max(claim.marks, default=len(tokens))
        resumed = self._nearest(claim, tokens, start)
        marked = [self._nearest(claim, tokens, mark) for mark in claim.marks if mark <= start]
        self._live[claim] = _Live(self._offered[resumed].buffer if resumed else BLANK, marked)
        self._refresh([resumed, *marked])
        parting = [found] if start + _WORTH_A_PASS <= found <= end - _WORTH_A_PASS else []
        pauses = {*range(_LONGEST_GAP, end, _LONGEST_GAP), *parting, *claim.marks}
        claim.pauses = sorted(pause for pause in pauses if pause > start)

    def place(self, claim: Claim) -> tuple[int, int]:
        live = self._live[claim]
        live.written = live.written or self._take()
        return live.current, live.written

    def current(self, claim: Claim) -> int:
        return self._live[claim].current

    def cut(self, claim: Claim, count: int) -> bool:
        """Undo this many guesses at the end of its last span, before that is committed. False if it cannot."""
        return self._store.undo_guesses(self._live[claim].written, count)

    def commit(self, claim: Claim) -> None:
        live = self._live[claim]
        live.current, live.written = live.written, BLANK
        if passed := [pause for pause in claim.pauses if pause <= len(claim.tokens)]:
            key, claim.pauses = self._remember(claim), claim.pauses[len(passed) :]
            if passed[-1] in claim.marks:
                live.marked.append(key)

    def close(self, claim: Claim, keep: int) -> None:
        live = self._live[claim]
        self._refresh(live.marked)
        if claim.tokens:
            self._remember(claim)
        for key in live.made:
            if key in self._offered and self._offered[key].length > keep:
                del self._offered[key]
        del self._live[claim]

    def recover(self) -> None:
        self._live.clear()

    def _nearest(self, claim: Claim, tokens: list[int], most: int) -> Key:
        """The snapshot of the longest start of these tokens; empty if there is none."""
        lengths = sorted({each.length for each in self._offered.values() if each.length <= most}, reverse=True)
        keys = (chain(claim.salt, tokens[:length]) for length in lengths)
        return next((key for key in keys if key in self._offered), b"")

    def _remember(self, claim: Claim) -> Key:
        key, live = chain(claim.salt, claim.tokens), self._live[claim]
        if key not in self._offered:
            self._offered[key] = _Snapshot(len(claim.tokens), live.current)
            live.made.append(key)
        return key

    def _refresh(self, keys: list[Key]) -> None:
        for key in keys:
            if key in self._offered:
                self._offered[key] = self._offered.pop(key)

    def _take(self) -> int:
        """A buffer that no open sequence needs.

        Their marked snapshots go last, since a template may rewrite a whole tool loop from its question on.
        """
        lives = self._live.values()
        spare = self._buffers - {live.current for live in lives} - {live.written for live in lives}
        if free := spare - {each.buffer for each in self._offered.values()}:
            return min(free)
        marked = {key for live in lives for key in live.marked}
        idle = [key for key, each in self._offered.items() if each.buffer in spare]
        return self._offered.pop(min(idle, key=lambda key: key in marked)).buffer
