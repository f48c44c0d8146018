"""The native kernels: any spans in one pass, over pages that all sequences share."""

import hashlib

import onnxruntime as ort

from qwen_runtime.backend import library
from qwen_runtime.backend.base import Kind, Output, Pace, Runner, Shortlist, Span, Want, output_of
from qwen_runtime.backend.native_session import TAIL_ROOM, NativeSession, SpanRow
from qwen_runtime.backend.pacing import Pacer
from qwen_runtime.cache.disk import DiskCache
from qwen_runtime.cache.entries import Entries
from qwen_runtime.cache.pages import PagePool


class NativeRunner(Runner):
    kernels = "native"
    session: NativeSession

    def __init__(self, session: NativeSession, slots: int, disk: Entries | None = None) -> None:
        self.session, self._pacer, pool = session, Pacer(), PagePool(session, slots)
        if disk is None:
            self.cache = session.cache_over(pool)
        else:
            self.cache = DiskCache(_identity(session), pool, session.snapshots(), session, disk)

    def pace(self, decoding: int) -> Pace:
        pace = self._pacer.pace(decoding)
        return pace if self.session.tail_counts is None else pace._replace(longest_draft=TAIL_ROOM)

    def forward(self, spans: list[Span]) -> list[Output]:
        ids: list[int] = []
        span_rows: list[SpanRow] = []
        table: list[int] = []
        for span in spans:
            ids += span.tokens
            span_rows.append((span.place.start, len(span.tokens), span.rows, len(table)))
            table += span.place.pages
            if span.place.states and self.session.tail_counts is not None:
                self.session.state(span.place.states[1])
                self.session.tail_counts[span.place.states[1]] = span.rows - 1 if span.kind is Kind.GUESSES else 0
        states = [span.place.states for span in spans if span.place.states]
        before = self.session.busy_seconds
        logits, *columns = self.session.run(ids, span_rows, table, states, whole_spans=spans)
        self._pacer.observe_step(self.session.busy_seconds - before, spans)

        if self.session.gives_hidden:
            hidden, first = columns.pop(), 0
            for span in spans:
                own = hidden[first : (first := first + (len(span.tokens) if len(hidden) == len(ids) else span.rows))]
                if span.hidden_to:
                    span.hidden_to(span.place.start, own)
        outputs, first = [], 0
        for span in spans:
            rows, shortlists = slice(first, first := first + span.rows), None
            if span.wants is Want.SHORTLIST:
                best, scores, bounds = (column[rows].tolist() for column in columns)
                shortlists = list(map(Shortlist, best, scores, (bound for [bound] in bounds)))
            outputs.append(output_of(logits[rows], shortlists))
        return outputs


def _identity(session: NativeSession) -> str:
    """All that a cached bit follows from, other than a claim's salt and tokens."""
    kernels = hashlib.sha256(library.path().read_bytes()).hexdigest()
    metadata, sizes = session.metadata, f"{session.pool.shape[1]} {session.states.shape[1]}"
    tower = f"{metadata.native_tower_graph} {ort.__version__}" if metadata.vision else ""  # part of it is stock
    arithmetic = f"{metadata.native_graph} {tower} {kernels} {library.instruction_set()}"
    return f"{session.hash_weights()} {arithmetic} {session.cache_type} {sizes}"
