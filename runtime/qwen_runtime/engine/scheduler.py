"""Decide which request gets which cache slot, and what the next step feeds. Touches no tensors."""

import time
from collections import deque
from dataclasses import dataclass, field

from qwen_runtime.engine.request import Request

PREFILL_CHUNK = 256
SHARED_PREFILL_CHUNK = 64  # while others are decoding, so that they do not freeze
_ROW_TILE = 4  # quantized kernels take rows in groups, and sum a leftover row in another order
_MAX_GAP = 2  # an idle row in a batch costs about a third of a separate pass


@dataclass
class Slot:
    index: int
    fed: list[int] = field(default_factory=list)  # the ids whose keys and values the cache holds
    request: Request | None = None
    prompt_tokens: int = 0  # of the latest request
    used_at: float = 0.0

    def unfed(self, limit: int) -> list[int]:
        """The next ids to feed; one over the limit rather than leave a prompt's last token alone."""
        tokens, start = self.request.tokens if self.request else [], len(self.fed)
        return tokens[start:] if len(tokens) - start <= limit + 1 else tokens[start : start + limit]

    @property
    def decoding(self) -> bool:
        return self.request is not None and len(self.request.tokens) == len(self.fed) + 1


class Scheduler:
    def __init__(self, max_slots: int) -> None:
        self.max_slots = max_slots
        self.slots: list[Slot] = []
        self.waiting: deque[Request] = deque()

    @property
    def running(self) -> int:
        return sum(slot.request is not None for slot in self.slots)

    def release_finished(self) -> None:
        for slot in self.slots:
            if slot.request is not None and slot.request.finish_reason is not None:
                slot.request, slot.used_at = None, time.perf_counter()

    def free_slot(self, prompt: list[int]) -> Slot | None:
        """The slot to serve this prompt from: a new one past the end only if all are busy."""
        free = [slot for slot in self.slots if slot.request is None]
        if not free:
            return Slot(len(self.slots)) if len(self.slots) < self.max_slots else None
        shared, best = max(((common_prefix(slot.fed, prompt), slot) for slot in free), key=lambda pair: pair[0])
        # A shared system prompt is no reason to overwrite someone's long conversation.
        # The last answer does not count, since templates drop its think block.
        return best if 2 * shared > min(best.prompt_tokens, len(best.fed)) else min(free, key=lambda slot: slot.used_at)

    def assign(self, slot: Slot, request: Request) -> None:
        if slot.index == len(self.slots):
            self.slots.append(slot)
        # A quantized model turns any rounding difference from a cold run into another answer for the same seed.
        # So resume on the edge of a row tile, and never with one token, which takes another attention kernel.
        del slot.fed[common_prefix(slot.fed, request.tokens[:-2]) // _ROW_TILE * _ROW_TILE :]
        request.cached_tokens, request.started_at = len(slot.fed), time.perf_counter()
        slot.request, slot.prompt_tokens = request, request.prompt_tokens

    def decode_batches(self) -> list[list[Slot]]:
        """Runs of adjacent slots that cover all which are decoding. A run may hold a few that are not."""
        runs: list[list[int]] = []
        for slot in self.slots:
            if slot.decoding:
                if runs and slot.index - runs[-1][1] <= _MAX_GAP:
                    runs[-1][1] = slot.index + 1
                else:
                    runs.append([slot.index, slot.index + 1])
        return [self.slots[start:end] for start, end in runs]

    def next_prefill(self) -> Slot | None:
        """Prompts take turns, so a short one does not wait for the whole of a long one."""
        pending = [slot for slot in self.slots if slot.request is not None and not slot.decoding]
        slot = min(pending, key=lambda slot: slot.used_at, default=None)
        if slot is not None:
            slot.used_at = time.perf_counter()
        return slot


def common_prefix(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
