"""The native kernels: any spans in one pass, over pages that all sequences share."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from qwen_runtime.backend.base import Backend, Floats, Pace, Sequence, Shortlist, Span
from qwen_runtime.backend.native_session import NativeSession, SpanRow, pages_for
from qwen_runtime.backend.pacing import Pacer
from qwen_runtime.backend.pages import Page, PagePool
from qwen_runtime.backend.states import StatePool
from qwen_runtime.format.contract import PAGE_TOKENS

_SHORT_SEQUENCE = 512


@dataclass(eq=False)
class _Paged(Sequence):
    pages: list[Page] = field(default_factory=list)
    shortlists: list[Shortlist] = field(default_factory=list)  # of the rows of its last span


class NativeBackend(Backend):
    kernels, shares_running_prefixes = "native", True

    def __init__(self, session: NativeSession, slots: int) -> None:
        self.session, self.metadata, self.threads = session, session.metadata, session.threads
        self.cache_type = session.cache_type
        self._slots, self._open = slots, 0
        self._numbers = itertools.count()
        self._pacer = Pacer()
        self._states = StatePool(len(session.states) - 1) if self.metadata.recurrent_layers else None
        self._pool = PagePool(len(session.pool))
        self._pool.wanted = slots * pages_for(_SHORT_SEQUENCE)

    @property
    def busy_seconds(self) -> float:
        return self.session.busy_seconds

    @property
    def cache_bytes(self) -> int:
        return self.session.pool.nbytes + self.session.states[1:].nbytes

    def end_profiling(self) -> Path:
        return self.session.end_profiling()

    def preallocate(self) -> None:
        self._pool.wanted = self._pool.size

    def open(self, tokens: list[int], max_length: int, reuse: int) -> Sequence | None:
        pool = self._pool
        found, known = pool.match(tokens[:reuse])
        if self._states and self._states.is_full:
            return None
        length = self._states.resumable(tokens, known) if self._states else known
        shared = found[: length // PAGE_TOKENS]
        # A page is left for each sequence that runs already, or this one would be put back at once.
        if pages_for(len(tokens)) - sum(page.users > 0 for page in shared) + self._open > pool.available:
            return None
        sequence = _Paged(next(self._numbers), tokens[:length], pages=list(shared))
        self._expect(len(tokens))
        for page in shared:
            pool.hold(page)
        if rest := length % PAGE_TOKENS:
            self._continue_page(sequence, found[len(shared)], rest)
        self.make_room(sequence, len(tokens))
        if self._states:
            self._states.open(sequence, tokens, known)
        self._open += 1
        return sequence

    def make_room(self, sequence: Sequence, length: int) -> bool:
        assert isinstance(sequence, _Paged)
        if (missing := pages_for(length) - len(sequence.pages)) > self._pool.available:
            return False
        if missing > 0:
            self._expect(length)
            sequence.pages += [self._pool.take() for _ in range(missing)]
        return True

    def pace(self, decoding: int) -> Pace:
        return self._pacer.pace(decoding)

    def forward(self, spans: list[Span]) -> list[Floats]:
        ids: list[int] = []
        rows: list[SpanRow] = []
        table: list[int] = []
        for sequence, start, tokens, wanted in spans:
            assert isinstance(sequence, _Paged)
            ids += tokens
            rows.append((start, len(tokens), wanted, len(table)))
            table += [page.number for page in sequence.pages]
        states = [self._states.for_span(span.sequence, len(span.tokens)) for span in spans] if self._states else []
        before = self.session.busy_seconds
        logits, *columns = self.session.run(ids, rows, table, states)
        shortlists = []
        if columns:  # only a generator has them
            shortlists = list(map(Shortlist, columns[0].tolist(), columns[1].tolist(), columns[2].ravel().tolist()))

        outputs, first, decoding, guesses = [], 0, 0, 0
        for sequence, _, tokens, wanted in spans:
            assert isinstance(sequence, _Paged)
            outputs.append(logits[first : first + wanted])
            sequence.shortlists = shortlists[first : first + wanted]
            first += wanted
            if wanted == len(tokens):
                decoding, guesses = decoding + 1, guesses + wanted - 1
        self._pacer.observe(self.session.busy_seconds - before, decoding, guesses, len(ids) - decoding - guesses)
        return outputs

    def shortlist(self, sequence: Sequence, row: int) -> Shortlist | None:
        assert isinstance(sequence, _Paged)
        return sequence.shortlists[row]

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        assert isinstance(sequence, _Paged)
        if self._states and not self._states.commit(sequence, tokens):
            return
        self._pool.record(sequence.pages, len(sequence.cached), tokens)
        sequence.cached += tokens

    def close(self, sequence: Sequence, forget: bool = False) -> None:
        assert isinstance(sequence, _Paged)
        self._pool.release(sequence.pages, forget)
        if self._states:
            self._states.close(sequence, forget)
        self._open -= 1

    def _expect(self, length: int) -> None:
        """Until the size is settled, the pool remembers a conversation for each slot, as long as the longest yet."""
        self._pool.wanted = max(self._pool.wanted, self._slots * (pages_for(length) + 1))

    def _continue_page(self, sequence: _Paged, source: Page, count: int) -> None:
        """Go on after a page's first tokens: in that page if nothing is lost by it, or else in a copy."""
        if source.users == 0 and len(source.tokens) == count:
            self._pool.hold(source)
            sequence.pages.append(source)
            return
        page = self._pool.take()  # which may evict the source, but leaves its bytes
        self.session.pool[page.number] = self.session.pool[source.number]
        sequence.pages.append(page)
        self._pool.record(sequence.pages, len(sequence.cached) - count, sequence.cached[-count:])
