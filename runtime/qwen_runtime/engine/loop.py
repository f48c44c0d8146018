"""The one generation loop: schedule, propose, forward, sample, commit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qwen_runtime.backend.session import Session
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.sampling import Floats, check_finite
from qwen_runtime.engine.scheduler import PREFILL_CHUNK, SHARED_PREFILL_CHUNK, Scheduler, Slot
from qwen_runtime.errors import InputError, QwenOnnxError

_CAPACITY_STEP = 256


class Engine:
    """Has no thread of its own: whichever caller is waiting for a token steps the whole batch."""

    def __init__(self, session: Session, sampled_ids: int, max_slots: int, fixed_capacity: int | None) -> None:
        self.session = session
        self.scheduler = Scheduler(max_slots)
        self._sampled_ids = sampled_ids
        self._capacity = fixed_capacity or 0
        self._turn = threading.Condition()
        self._busy = False

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def run_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            with self._exclusive(unless=ready) as mine:
                if mine:
                    self._step()

    def step(self) -> None:
        with self._exclusive():
            self._step()

    def preallocate(self) -> None:
        """Allocate every slot now, for a host that wants its memory settled at the start."""
        with self._exclusive():
            slots = self.scheduler.slots
            self.session.reserve(self.scheduler.max_slots, self._capacity)
            slots.extend(Slot(index) for index in range(len(slots), self.scheduler.max_slots))

    def score(self, ids: list[int], chunk: int = PREFILL_CHUNK) -> list[Floats]:
        """Logits at every position, a [tokens, vocabulary] array for each chunk."""
        with self._exclusive():
            self.scheduler.release_finished()
            while (slot := self.scheduler.free_slot([])) is None:
                self._step()
            self._reserve(slot, len(ids))
            slot.fed.clear()
            parts = []
            for start in range(0, len(ids), chunk):
                tokens = ids[start : start + chunk]
                parts.append(self.session.forward(slot.index, [tokens], [start], len(tokens))[0].copy())
                check_finite(parts[-1])
            return parts

    @contextmanager
    def _exclusive(self, unless: Callable[[], object] = bool) -> Iterator[bool]:
        """Take the session for this thread, unless another thread's step brings what it waits for."""
        mine = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: not self._busy or unless())
                if not unless():
                    mine = self._busy = True
            yield mine
        finally:
            if mine:
                with self._turn:
                    self._busy = False
                    self._turn.notify_all()

    def _step(self) -> None:
        self._admit()
        batches = self.scheduler.decode_batches()
        for slots in batches:
            with self._guard([slot for slot in slots if slot.decoding]):
                self._decode(slots, alone=len(batches) == len(slots) == 1)
        self.scheduler.release_finished()  # a request cancelled in mid-step has nothing left to feed
        if (slot := self.scheduler.next_prefill()) is not None:
            with self._guard([slot]):
                self._feed(slot, slot.unfed(SHARED_PREFILL_CHUNK if batches else PREFILL_CHUNK), [])
        self.scheduler.release_finished()

    def _admit(self) -> None:
        scheduler = self.scheduler
        scheduler.release_finished()
        full = False
        for request in list(scheduler.waiting):
            if request.finish_reason is None:
                if full or (slot := scheduler.free_slot(request.tokens)) is None:
                    full = True
                    continue
                try:
                    self._reserve(slot, request.max_length)
                    scheduler.assign(slot, request)
                except (MemoryError, OSError, RuntimeError) as error:
                    if scheduler.running and slot.index == len(scheduler.slots):
                        full = True  # no room for another slot, so wait for one of those that exist
                        continue
                    cause = f"no memory for a cache of {request.max_length} tokens: {error}"
                    request.fail(error if isinstance(error, InputError) else QwenOnnxError(cause))
            scheduler.waiting.remove(request)

    def _reserve(self, slot: Slot, length: int) -> None:
        capacity = self._capacity
        if length > capacity:
            # Growing by half keeps the copying rare in a long conversation.
            wanted = -(-max(length, capacity * 3 // 2) // _CAPACITY_STEP) * _CAPACITY_STEP
            capacity = min(wanted, self.session.metadata.max_positions)
        self.session.reserve(slot.index + 1, capacity)
        self._capacity = capacity

    @contextmanager
    def _guard(self, slots: list[Slot]) -> Iterator[None]:
        """A failure ends the requests that it touched, and no others."""
        try:
            yield
        except Exception as error:
            for slot in slots:
                slot.fed.clear()
                if slot.request is not None:
                    slot.request.fail(error)

    def _decode(self, slots: list[Slot], alone: bool) -> None:
        # The attention kernel takes several tokens on top of a past for one sequence only.
        if alone and (request := slots[0].request) is not None:
            self._feed(slots[0], slots[0].unfed(1), request.draft())
            return
        # A row that is not decoding gets a filler token past its end, which its next real token overwrites.
        # Every slot has room for one, since a request's last token is never fed.
        tokens = [slot.unfed(1) if slot.decoding else [0] for slot in slots]
        logits = self.session.forward(slots[0].index, tokens, [len(slot.fed) for slot in slots])
        for slot, fed, rows in zip(slots, tokens, logits, strict=True):
            if slot.decoding:
                with self._guard([slot]):
                    self._commit(slot, fed, [], rows)

    def _feed(self, slot: Slot, tokens: list[int], draft: list[int]) -> None:
        logits = self.session.forward(slot.index, [tokens + draft], [len(slot.fed)], 1 + len(draft))
        self._commit(slot, tokens, draft, logits[0])

    def _commit(self, slot: Slot, fed: list[int], draft: list[int], logits: Floats) -> None:
        """Sample as if there were no draft, and go on while the draft agrees: so it can never change the output."""
        request, accepted = slot.request, 0
        if request is not None and len(slot.fed) + len(fed) == len(request.tokens):
            while request.finish_reason is None:
                token = request.advance(logits[accepted, : self._sampled_ids])
                if request.finish_reason is not None or draft[accepted : accepted + 1] != [token]:
                    break
                accepted += 1
        # Last, so that after a Ctrl-C above, these tokens are just fed again.
        slot.fed += fed + draft[:accepted]
