"""The native kernels: any spans in one pass, over pages that all sequences share."""

from qwen_runtime.backend.base import Output, Pace, Runner, Shortlist, Span, Want, output_of
from qwen_runtime.backend.native_session import NativeSession, SpanRow
from qwen_runtime.backend.pacing import Pacer
from qwen_runtime.cache.pages import PagePool


class NativeRunner(Runner):
    kernels = "native"
    session: NativeSession

    def __init__(self, session: NativeSession, slots: int) -> None:
        self.session, self.cache = session, session.cache_over(PagePool(session, slots))
        self._pacer = Pacer()

    def pace(self, decoding: int) -> Pace:
        return self._pacer.pace(decoding)

    def forward(self, spans: list[Span]) -> list[Output]:
        ids: list[int] = []
        span_rows: list[SpanRow] = []
        table: list[int] = []
        for span in spans:
            ids += span.tokens
            span_rows.append((span.place.start, len(span.tokens), span.rows, len(table)))
            table += span.place.pages
        states = [span.place.states for span in spans if span.place.states]
        before = self.session.busy_seconds
        logits, *columns = self.session.run(ids, span_rows, table, states)
        self._pacer.observe_step(self.session.busy_seconds - before, spans)

        outputs, first = [], 0
        for span in spans:
            rows, shortlists = slice(first, first := first + span.rows), None
            if span.wants is Want.SHORTLIST:
                best, scores, bounds = (column[rows].tolist() for column in columns)
                shortlists = list(map(Shortlist, best, scores, (bound for [bound] in bounds)))
            outputs.append(output_of(logits[rows], shortlists))
        return outputs
