"""ONNX Runtime's own kernels, on CPU or CUDA. What they cannot do is worked around here, and nowhere else."""

import time
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.backend.base import NO_DRAFTS, Backend, Floats, Pace, Sequence, Span, common_prefix
from qwen_runtime.backend.session import Session
from qwen_runtime.errors import InputError, QwenOnnxError

PREFILL_CHUNK = 256
SHARED_PREFILL_CHUNK = 64  # while others are decoding, so that they do not freeze
_DRAFT_COST = 0.45  # one more position takes about a third of a step; the rest is a margin
_CAPACITY_STEP = 256
_ROW_TILE = 4  # quantized kernels take rows in groups, and sum a leftover row in another order
_MAX_GAP = 2  # an idle row in a batch costs about a third of a separate pass
_FILLER = [0]


@dataclass(eq=False)
class _Slot(Sequence):
    busy: bool = False
    prompt_tokens: int = 0  # of the latest request
    closed_at: float = 0.0


class StockBackend(Backend):
    def __init__(self, session: Session, max_slots: int, capacity: int | None = None) -> None:
        self.session, self.metadata, self.threads = session, session.metadata, session.threads
        self._max_slots, self._capacity = max_slots, capacity or 0
        self._slots: list[_Slot] = []

    @property
    def busy_seconds(self) -> float:
        return self.session.busy_seconds

    @property
    def cache_bytes(self) -> int:
        return self.session.cache_bytes

    def end_profiling(self) -> Path:
        return self.session.end_profiling()

    def preallocate(self) -> None:
        self.session.reserve(self._max_slots, self._capacity)
        self._slots += [_Slot(number) for number in range(len(self._slots), self._max_slots)]

    def open(self, tokens: list[int], max_length: int, reuse: bool = True) -> Sequence | None:
        if (slot := self._choose_slot(tokens if reuse else [])) is None:
            return None
        is_new = slot.number == len(self._slots)
        try:
            self._reserve(slot, max_length)
        except (MemoryError, OSError, RuntimeError) as error:
            if is_new and self._slots:  # all are busy, so one will come free
                return None
            if isinstance(error, InputError):
                raise
            raise QwenOnnxError(f"no memory for a cache of {max_length} tokens: {error}") from error
        if is_new:
            self._slots.append(slot)
        # A quantized model turns any rounding difference from a cold run into another answer for the same seed.
        # So resume on the edge of a row tile, and never with one token, which takes another attention kernel.
        shared = common_prefix(slot.cached, tokens[:-2]) if reuse else 0
        del slot.cached[shared // _ROW_TILE * _ROW_TILE :]
        slot.busy, slot.prompt_tokens = True, len(tokens)
        return slot

    def pace(self, decoding: int) -> Pace:
        # The attention kernel takes several tokens on top of a past for one sequence only.
        return Pace(1, SHARED_PREFILL_CHUNK if decoding else PREFILL_CHUNK, _DRAFT_COST if decoding == 1 else NO_DRAFTS)

    def forward(self, spans: list[Span]) -> list[Floats]:
        singles = {span.sequence.number: span for span in spans if len(span.tokens) == 1}
        logits: dict[int, Floats] = {}
        # These go first: a filler lands just past its slot's end, where the slot's next real token overwrites it.
        # Every slot has room for one, since a request's last token is never fed.
        for run in _adjacent_runs(sorted(singles)):
            tokens = [singles[number].tokens if number in singles else _FILLER for number in run]
            starts = [singles[number].start if number in singles else len(self._slots[number].cached) for number in run]
            logits.update(zip(run, self.session.forward(run.start, tokens, starts), strict=True))
        for sequence, start, chunk, rows in spans:
            if len(chunk) > 1:
                logits[sequence.number] = self.session.forward(sequence.number, [chunk], [start], max(rows, 1))[0]
        return [logits[span.sequence.number][: span.rows] for span in spans]

    def close(self, sequence: Sequence, forget: bool = False) -> None:
        slot = self._slots[sequence.number]
        slot.busy, slot.closed_at = False, time.perf_counter()
        if forget:
            slot.cached.clear()

    def _choose_slot(self, prompt: list[int]) -> _Slot | None:
        """A new one past the end only if all are busy."""
        free = [slot for slot in self._slots if not slot.busy]
        if not free:
            return _Slot(len(self._slots)) if len(self._slots) < self._max_slots else None
        best = max(free, key=lambda slot: common_prefix(slot.cached, prompt))
        # A shared system prompt is no reason to overwrite someone's long conversation.
        # The last answer does not count, since templates drop its think block.
        continues = 2 * common_prefix(best.cached, prompt) > min(best.prompt_tokens, len(best.cached))
        return best if continues else min(free, key=lambda slot: slot.closed_at)

    def _reserve(self, slot: _Slot, length: int) -> None:
        capacity = self._capacity
        if length > capacity:
            # Growing by half keeps the copying rare in a long conversation.
            wanted = -(-max(length, capacity * 3 // 2) // _CAPACITY_STEP) * _CAPACITY_STEP
            capacity = min(wanted, self.metadata.max_positions)
        self.session.reserve(slot.number + 1, capacity)
        self._capacity = capacity


def _adjacent_runs(numbers: list[int]) -> list[range]:
    """Runs of slots that cover these, which are in order. A run may hold a few others."""
    runs: list[range] = []
    for number in numbers:
        if runs and number - runs[-1].stop <= _MAX_GAP:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
