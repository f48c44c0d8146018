"""A cache whose full pages and snapshots outlive the process.

To the parts below, loading is one more way to compute a span: its results are put in their place, and committed. Like
a long prompt, it is spread over steps, so that other streams go on.
"""

import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from qwen_runtime.cache.base import Claim, chain
from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.entries import PAGES, STATES, Entries
from qwen_runtime.cache.store import SavingStore

_PAGE_AGE = 1000  # nanoseconds: a page counts as older than the one before, without which it is useless
_LOADING_SECONDS = 0.05  # in one step
_LATE_PAGES = 8  # in one step, of those that memory had and the disk has lost


@dataclass
class _Progress:
    opened_at: int
    loading: Iterator[None]  # each item is one file's work
    saved_pages: int = 0
    is_stuck: bool = False  # a page found no room, so later ones would be useless


class DiskCache(Cache):
    def __init__(self, store: SavingStore, entries: Entries) -> None:
        super().__init__(store, store.identity())
        self._store, self._entries, self._size = store, entries, store.page_tokens
        self._page, self._state = np.empty(store.page_bytes, np.uint8), np.empty(store.state_bytes, np.uint8)
        self._progress: dict[Claim, _Progress] = {}

    def open(
        self, tokens: list[int], max_length: int, reuse: int = 0, marks: Iterable[int] = (), salt: bytes = b""
    ) -> Claim | None:
        if (claim := super().open(tokens, max_length, reuse, marks, salt)) is not None:
            self._progress[claim] = _Progress(time.time_ns(), self._load(claim, list(tokens), reuse))
        return claim

    def restore(self, claim: Claim) -> bool:
        deadline = time.perf_counter() + _LOADING_SECONDS
        return all(time.perf_counter() < deadline for _ in self._progress[claim].loading)

    def commit(self, claim: Claim, span: list[int], unwanted: int = 0) -> None:
        pauses = len(claim.pauses)
        super().commit(claim, span, unwanted)
        self._save_pages(claim, most=len(span) // self._size + _LATE_PAGES)
        if len(claim.pauses) < pauses:
            self._save_snapshot(claim)

    def close(self, claim: Claim, keep: int = 0) -> None:
        if keep >= len(claim.tokens):
            self._save_snapshot(claim)
        super().close(claim, keep)
        del self._progress[claim]

    def recover(self) -> None:
        super().recover()
        self._progress.clear()

    def _load(self, claim: Claim, tokens: list[int], most: int) -> Iterator[None]:
        load = self._load_snapshot if self._snapshots else self._load_pages
        end = yield from load(claim, tokens, most)
        if end > len(claim.tokens):
            self.commit(claim, tokens[len(claim.tokens) : end])

    def _load_pages(self, claim: Claim, tokens: list[int], most: int) -> Generator[None, None, int]:
        """Fill its pages for as long as the disk has them. Returns how many tokens that makes."""
        whole = len(claim.tokens) // self._size
        key = claim.pages[whole - 1].key if whole else claim.salt
        while whole * self._size < most and (whole + 1) * self._size <= len(tokens):
            key = chain(key, tokens[whole * self._size : (whole + 1) * self._size])
            if not self._entries.read(f"{PAGES}/{key.hex()}", [self._page]):
                break
            self._store.write_page(claim.pages[whole].number, self._page)
            whole += 1
            yield
        return min(whole * self._size, most)

    def _load_snapshot(self, claim: Claim, tokens: list[int], most: int) -> Generator[None, None, int]:
        """The longest that has all of its pages. Returns its length, or 0."""
        names = self._entries.names(STATES)
        lengths = {int(name.rpartition("-")[2]) for name in names if name.rpartition("-")[2].isdigit()}
        later = sorted((length for length in lengths if len(claim.tokens) < length <= most), reverse=True)
        found = [length for length in later if _state_name(claim, tokens[:length]) in names]
        paged = yield from self._load_pages(claim, tokens, max(found, default=0) // self._size * self._size)
        for length in found:
            whole, rest = divmod(length, self._size)
            name = _state_name(claim, tokens[:length])
            if whole * self._size <= paged and self._entries.read(name, [self._state, self._page]):
                _, written = self.place(claim).states or (0, 0)
                self._store.write_state(written, self._state)
                if rest:
                    self._store.write_page(claim.pages[whole].number, self._page)
                return length
        return 0

    def _save_pages(self, claim: Claim, most: int) -> None:
        progress = self._progress[claim]
        while most and not progress.is_stuck and progress.saved_pages < len(claim.tokens) // self._size:
            page, used_at = claim.pages[progress.saved_pages], progress.opened_at - progress.saved_pages * _PAGE_AGE
            name = f"{PAGES}/{page.key.hex()}"
            if not self._entries.touch(name, used_at):
                progress.is_stuck = not self._entries.keep(name, [self._store.read_page(page.number)], used_at)
                most -= 1
            progress.saved_pages += 1

    def _save_snapshot(self, claim: Claim) -> None:
        """With its last page, which need not be full."""
        length, progress = len(claim.tokens), self._progress[claim]
        if not self._snapshots or length < self._size or progress.is_stuck:
            return
        name, used_at = _state_name(claim, claim.tokens), progress.opened_at - length // self._size * _PAGE_AGE
        if not self._entries.touch(name, used_at):
            state, page = self._snapshots.current(claim), claim.pages[(length - 1) // self._size].number
            self._entries.keep(name, [self._store.read_state(state), self._store.read_page(page)], used_at)


def _state_name(claim: Claim, tokens: list[int]) -> str:
    return f"{STATES}/{chain(claim.salt, tokens).hex()}-{len(tokens)}"
