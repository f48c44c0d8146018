"""The file's own graph, on the CPU, or on CUDA for a file from before the GPU runner."""

from dataclasses import replace
from pathlib import Path

from qwen_runtime.cache.cache import Cache
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.base import NO_DRAFTS, Floats, Output, Pace, Runner, Span, rows_of
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.stock.session import StockSession
from qwen_runtime.runners.stock.store import StockStore

PREFILL_CHUNK = 256
SHARED_PREFILL_CHUNK = 64  # while others are decoding, so that they do not freeze
_DRAFT_COST = 0.45  # one more position takes about a third of a step; the rest is a margin
_MAX_GAP = 2  # an idle row in a batch costs about a third of a separate pass


class StockRunner(Runner):
    kernels, devices = "stock", ("cpu", "cuda")
    store: StockStore
    session: StockSession

    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        if asked.context is None and asked.stock_context:
            asked = replace(asked, context=min(asked.stock_context, metadata.max_positions))
        self.metadata, self.store = metadata, StockStore(metadata, asked.budget, asked.device or "cpu")
        self.session, self.cache = StockSession(path, metadata, asked, self.store), Cache(self.store)

    @classmethod
    def cache_types(cls, metadata: Metadata) -> tuple[str, ...]:
        return (metadata.stock_cache_type,)

    @classmethod
    def why_not(cls, path: Path, metadata: Metadata, device: str, is_optional: bool = False) -> str:
        if device == "cuda" and metadata.device != "cuda":
            return "its own graph is for the CPU"
        if device == "cpu" and metadata.cache_type == "bfloat16":
            return "a bf16 graph runs only on CUDA; export it again with --device cpu"
        return ""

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
        return [Output(rows_of(logits[slot][: span.rows])) for slot, span in by_slot.items()]


def _adjacent_runs(numbers: list[int]) -> list[range]:
    """Runs of slots that cover these, which are in order. A run may hold a few others."""
    runs: list[range] = []
    for number in numbers:
        if runs and number - runs[-1].stop <= _MAX_GAP:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
