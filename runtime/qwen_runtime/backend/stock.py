"""ONNX Runtime's own kernels, on CPU or CUDA. What they cannot do is worked around here, and nowhere else."""

from qwen_runtime.backend.base import NO_DRAFTS, Floats, Output, Pace, Runner, Span, output_of
from qwen_runtime.backend.stock_session import StockSession
from qwen_runtime.cache.slots import SlotPool

PREFILL_CHUNK = 256
SHARED_PREFILL_CHUNK = 64  # while others are decoding, so that they do not freeze
_DRAFT_COST = 0.45  # one more position takes about a third of a step; the rest is a margin
_MAX_GAP = 2  # an idle row in a batch costs about a third of a separate pass


class StockRunner(Runner):
    kernels = "stock"
    session: StockSession

    def __init__(self, session: StockSession, slots: int, capacity: int | None = None) -> None:
        self.session, self.cache = session, session.cache_over(SlotPool(session, slots, capacity))

    def pace(self, decoding: int) -> Pace:
        # The attention kernel takes several tokens on top of a past for one sequence only.
        return Pace(1, SHARED_PREFILL_CHUNK if decoding else PREFILL_CHUNK, _DRAFT_COST if decoding == 1 else NO_DRAFTS)

    def forward(self, spans: list[Span]) -> list[Output]:
        by_slot = {span.place.pages[0]: span for span in spans}
        # A recurrent state has buffers of its own, so it cannot share a pass.
        singles = {slot: span for slot, span in by_slot.items() if len(span.tokens) == 1 and not span.place.states}
        logits: dict[int, Floats] = {}
        # These go first: an idle slot's filler lands past its end, where a chunk of this step may overwrite it.
        for run in _adjacent_runs(sorted(singles)):
            tokens = [singles[slot].tokens if slot in singles else [] for slot in run]
            starts = [singles[slot].place.start if slot in singles else 0 for slot in run]
            sights = [singles[slot].sight if slot in singles else None for slot in run]
            logits.update(zip(run, self.session.forward(run.start, tokens, starts, 1, None, sights), strict=True))
        for slot, span in by_slot.items():
            if slot not in singles:
                place, rows = span.place, max(span.rows, 1)
                logits[slot] = self.session.forward(
                    slot, [span.tokens], [place.start], rows, place.states, [span.sight]
                )[0]
        return [output_of(logits[slot][: span.rows]) for slot, span in by_slot.items()]


def _adjacent_runs(numbers: list[int]) -> list[range]:
    """Runs of slots that cover these, which are in order. A run may hold a few others."""
    runs: list[range] = []
    for number in numbers:
        if runs and number - runs[-1].stop <= _MAX_GAP:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
