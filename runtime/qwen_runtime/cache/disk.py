"""A cache whose full pages and snapshots outlive the process.

To the parts below, loading is one more way to compute a span: its results are put in their place, and committed.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.cache.base import Claim, Pool, chain
from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.entries import PAGES, STATES, Entries
from qwen_runtime.cache.snapshots import Snapshots

_PAGE_AGE = 1000  # nanoseconds: a page counts as older than the one before, without which it is useless


class Memory(Protocol):
    page_tokens: int

    def page(self, number: int) -> NDArray[np.uint8]: ...

    def state(self, number: int) -> NDArray[np.uint8]: ...


@dataclass
class _Progress:
    opened_at: int
    saved_pages: int = 0
    is_stuck: bool = False  # a page found no room, so later ones would be useless


class DiskCache(Cache):
    def __init__(self, salt: str, pool: Pool, snapshots: list[Snapshots], memory: Memory, entries: Entries) -> None:
        super().__init__(salt, pool, snapshots)
        self._snapshots, self._memory, self._entries = snapshots, memory, entries
        self._size, self._page = memory.page_tokens, np.empty_like(memory.page(0))
        self._progress: WeakKeyDictionary[Claim, _Progress] = WeakKeyDictionary()

    def open(
        self, tokens: list[int], max_length: int, reuse: int = 0, marks: Iterable[int] = (), salt: bytes = b""
    ) -> Claim | None:
        if (claim := super().open(tokens, max_length, reuse, marks, salt)) is not None:
            self._progress[claim] = _Progress(time.time_ns())
            end = self._load_snapshot(claim, tokens[:reuse]) if self._snapshots else self._load(claim, tokens, reuse)
            if end > len(claim.tokens):
                self.commit(claim, tokens[len(claim.tokens) : end])
        return claim

    def commit(self, claim: Claim, span: list[int], unwanted: int = 0) -> None:
        pauses, progress = len(claim.pauses), self._progress[claim]
        super().commit(claim, span, unwanted)
        while not progress.is_stuck and (index := progress.saved_pages) < len(claim.tokens) // self._size:
            page = claim.pages[index]
            name, content = f"{PAGES}/{page.key.hex()}", self._memory.page(page.number)
            progress.is_stuck = not self._entries.keep(name, [content], progress.opened_at - index * _PAGE_AGE)
            progress.saved_pages += 1
        if len(claim.pauses) < pauses:
            self._save_snapshot(claim)

    def close(self, claim: Claim, keep: int = 0) -> None:
        if self._snapshots and keep >= len(claim.tokens):
            self._save_snapshot(claim)
        super().close(claim, keep)

    def _load(self, claim: Claim, tokens: list[int], most: int) -> int:
        """Fill its pages for as long as the disk has them. Returns how many tokens that makes."""
        whole = len(claim.tokens) // self._size
        key = claim.pages[whole - 1].key if whole else claim.salt
        while whole * self._size < most and (whole + 1) * self._size <= len(tokens):
            key = chain(key, tokens[whole * self._size : (whole + 1) * self._size])
            # Not straight into its place, whose first tokens may be on offer.
            if not self._entries.read(f"{PAGES}/{key.hex()}", [self._page]):
                break
            self._memory.page(claim.pages[whole].number)[:] = self._page
            whole += 1
        return min(whole * self._size, most)

    def _load_snapshot(self, claim: Claim, tokens: list[int]) -> int:
        """The longest that has all of its pages. Returns its length, or 0."""
        names = self._entries.names(STATES)
        lengths = {int(tail) for name in names if (tail := name.rpartition("-")[2]).isdigit()}
        later = sorted((length for length in lengths if len(claim.tokens) < length <= len(tokens)), reverse=True)
        found = [length for length in later if _state_name(claim, tokens[:length]) in names]
        paged = self._load(claim, tokens, found[0] // self._size * self._size) if found else 0
        for length in (length for length in found if length - length % self._size <= paged):
            _, written = self.place(claim).states or (0, 0)
            if self._entries.read(_state_name(claim, tokens[:length]), [self._memory.state(written), self._page]):
                if length % self._size:
                    self._memory.page(claim.pages[length // self._size].number)[:] = self._page
                return length
        return 0

    def _save_snapshot(self, claim: Claim) -> None:
        """With its last page, which need not be full."""
        length, progress = len(claim.tokens), self._progress[claim]
        if length >= self._size and not progress.is_stuck:
            state = self._memory.state(self._snapshots[0].current(claim))
            parts = [state, self._memory.page(claim.pages[(length - 1) // self._size].number)]
            self._entries.keep(
                _state_name(claim, claim.tokens), parts, progress.opened_at - length // self._size * _PAGE_AGE
            )


def _state_name(claim: Claim, tokens: list[int]) -> str:
    return f"{STATES}/{chain(claim.salt, tokens).hex()}-{len(tokens)}"
