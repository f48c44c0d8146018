"""ONNX Runtime's own kernels, on CPU or CUDA. What they cannot do is worked around here, and nowhere else."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.backend.base import NO_DRAFTS, Backend, Floats, Pace, Sequence, Span, common_prefix
from qwen_runtime.backend.session import Session
from qwen_runtime.backend.states import StatePool
from qwen_runtime.errors import InputError, QwenOnnxError

STOCK_CACHE_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
PREFILL_CHUNK = 256
SHARED_PREFILL_CHUNK = 64  # while others are decoding, so that they do not freeze
_DRAFT_COST = 0.45  # one more position takes about a third of a step; the rest is a margin
_CAPACITY_STEP = 256
_ROW_TILE = 4  # quantized kernels take rows in groups, and sum a leftover row in another order
_MAX_GAP = 2  # an idle row in a batch costs about a third of a separate pass
_FILLER = [0]
_PROMPT_SUFFIX = 4  # tokens, such as an empty think block, that a template drops from the turns that are past


@dataclass(eq=False)
class _Slot(Sequence):
    busy: bool = False
    prompt_tokens: int = 0  # of the latest request
    max_length: int = 0
    closed_at: float = 0.0


class StockBackend(Backend):
    kernels = "stock"

    def __init__(self, session: Session, max_slots: int, capacity: int | None = None) -> None:
        self.session, self.metadata, self.threads = session, session.metadata, session.threads
        self.cache_type = STOCK_CACHE_TYPES[self.metadata.cache_type]
        self.maps_weights = session.device == "cpu" and bool(self.metadata.data_file)
        self.shares_running_prefixes = session.device == "cpu"
        self._max_slots, self._least_capacity = max_slots, capacity or 0
        self._slots: list[_Slot] = []
        self._states = StatePool(len(session.states.pool) - 1) if self.metadata.recurrent_layers else None

    @property
    def busy_seconds(self) -> float:
        return self.session.busy_seconds

    @property
    def cache_bytes(self) -> int:
        return self.session.cache_bytes + self.session.states.pool[1:].nbytes

    def end_profiling(self) -> Path:
        return self.session.end_profiling()

    def preallocate(self) -> None:
        self._reshape(self._max_slots, max(self._least_capacity, self.session.shape[1]))

    def open(self, tokens: list[int], max_length: int, reuse: int) -> Sequence | None:
        if self._states and self._states.is_full:
            return None
        if (slot := self._find_room(tokens if reuse else [], max_length)) is None:
            return None
        # A quantized model turns any rounding difference from a cold run into another answer for the same seed.
        # So resume on the edge of a row tile, and never with one token, which takes another attention kernel.
        reusable = tokens[: max(0, min(reuse, len(tokens) - 2))]
        sources = [slot, *self._slots] if self.session.device == "cpu" else [slot]
        lengths = [common_prefix(other.cached, reusable) for other in sources]
        source, known = sources[lengths.index(max(lengths))], max(lengths)
        length = self._states.resumable(tokens, known) if self._states else known // _ROW_TILE * _ROW_TILE
        if source is not slot:
            slot.cached = []  # in case the copying is interrupted
            self.session.copy_prefix(source.number, slot.number, length)
        slot.cached = tokens[:length]
        slot.busy, slot.prompt_tokens, slot.max_length = True, len(tokens), max_length
        if self._states:
            self._states.open(slot, tokens, known)
        return slot

    def pace(self, decoding: int) -> Pace:
        # The attention kernel takes several tokens on top of a past for one sequence only.
        return Pace(1, SHARED_PREFILL_CHUNK if decoding else PREFILL_CHUNK, _DRAFT_COST if decoding == 1 else NO_DRAFTS)

    def forward(self, spans: list[Span]) -> list[Floats]:
        if self._states:  # each has its own buffers, so none can share a pass
            return [self._forward_alone(span, self._states) for span in spans]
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

    def _forward_alone(self, span: Span, states: StatePool) -> Floats:
        sequence, start, tokens, rows = span
        buffers = states.for_span(sequence, len(tokens))
        logits: Floats = self.session.forward(sequence.number, [tokens], [start], max(rows, 1), buffers)[0, :rows]
        return logits

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        if not self._states or self._states.commit(sequence, tokens):
            super().commit(sequence, tokens)

    def close(self, sequence: Sequence, forget: bool = False) -> None:
        slot = self._slots[sequence.number]
        if self._states:
            self._states.close(slot, forget)
        slot.busy, slot.closed_at = False, time.perf_counter()
        del slot.cached[0 if forget else self.session.shape[1] - 1 :]  # room for a filler

    def _find_room(self, prompt: list[int], length: int) -> _Slot | None:
        """A free slot that can hold this length. None if there will be one when another request ends."""
        busy = [slot for slot in self._slots if slot.busy]
        if len(busy) == self._max_slots:
            return None
        for number, slots, capacity in self._layouts(prompt, length):
            try:
                self._reshape(slots, capacity)
                return self._slots[number]
            except (MemoryError, OSError, RuntimeError) as error:
                failure = error
        if busy:
            return None
        if isinstance(failure, InputError):
            raise failure
        raise QwenOnnxError(f"no memory for a cache of {length} tokens: {failure}") from failure

    def _layouts(self, prompt: list[int], length: int) -> Iterator[tuple[int, int, int]]:
        """A slot's number, and the cache's shape. Each takes less memory than the last, and forgets more."""
        count, capacity = self.session.shape
        if length > capacity:  # growing by half keeps the copying rare in a long conversation
            capacity = self._capacity_for(max(length, capacity * 3 // 2))
        free = sorted((slot for slot in self._slots if not slot.busy), key=lambda slot: slot.closed_at)
        continued = [slot for slot in free if _continues(prompt, slot)]
        if continued:
            yield max(continued, key=lambda slot: common_prefix(slot.cached, prompt)).number, count, capacity
        elif count < self._max_slots:
            yield count, count + 1, capacity
        if free:
            yield free[0].number, count, capacity
        busy = [slot for slot in self._slots if slot.busy]
        number = min((slot.number for slot in free), default=count)
        longest = max([length, *(slot.max_length for slot in busy)])
        yield number, 1 + max([number, *(slot.number for slot in busy)]), self._capacity_for(longest)

    def _capacity_for(self, length: int) -> int:
        if length <= self._least_capacity:
            return self._least_capacity
        return min(-(-length // _CAPACITY_STEP) * _CAPACITY_STEP, self.metadata.max_positions)

    def _reshape(self, slots: int, capacity: int) -> None:
        self.session.reserve(slots, capacity)
        self._slots = self._slots[:slots] + [_Slot(number) for number in range(len(self._slots), slots)]
        for slot in self._slots:
            del slot.cached[capacity - 1 :]  # room for a filler


def _continues(prompt: list[int], slot: _Slot) -> bool:
    """Whether taking the slot loses nothing but an answer that the prompt has dropped, or rewritten."""
    return common_prefix(slot.cached, prompt) >= min(slot.prompt_tokens - _PROMPT_SUFFIX, len(slot.cached))


def _adjacent_runs(numbers: list[int]) -> list[range]:
    """Runs of slots that cover these, which are in order. A run may hold a few others."""
    runs: list[range] = []
    for number in numbers:
        if runs and number - runs[-1].stop <= _MAX_GAP:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
