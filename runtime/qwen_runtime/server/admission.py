"""What open requests may hold together: places in the queue, and memory. Both are counted before a body is read."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from qwen_runtime.server.problems import Problem

_LEAST_BYTES = 2**29
_LARGEST_BODIES = 8  # that the bound must be able to hold
_BODY_COPIES = 3  # as it is read, parsed and decoded
_POLL_SECONDS = 0.05


class Admission:
    def __init__(self, places: int, max_body_bytes: int) -> None:
        self.places, self.memory = places, max(_LEAST_BYTES, _LARGEST_BODIES * max_body_bytes)
        self.taken_places = self.taken_memory = 0
        self.lock = threading.Lock()  # requests are prepared on threads

    @contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        ticket = Ticket(self)
        try:
            ticket.take_places(1)
            yield ticket
        finally:
            ticket.give_back()


class Ticket:
    """One request's share."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._places, self._held = admission, 0, dict[str, int]()
        self._is_open = True

    def take_places(self, count: int) -> None:
        """In all."""
        admission = self._admission
        if count > admission.places:
            raise Problem(400, f"this asks for {count} choices, and the limit is {admission.places}", "n")
        if admission.taken_places + count - self._places > admission.places:
            raise Problem(429, f"the queue is full at {admission.places} requests; try again", code="queue_full")
        admission.taken_places += count - self._places
        self._places = count

    async def wait_for_body(self, size: int) -> None:
        """Bodies leave half of the memory for what they are decoded to. A request that waits holds none."""
        while not self._take("body", _BODY_COPIES * size, self._admission.memory // 2):
            await asyncio.sleep(_POLL_SECONDS)

    def shrink_body(self, size: int) -> None:
        with self._admission.lock:
            self._set("body", _BODY_COPIES * size)

    def hold(self, purpose: str, size: int) -> None:
        """It cannot wait, since it holds its body, and so may those that it would wait for."""
        if size > self._held.get(purpose, 0) and not self._take(purpose, size, self._admission.memory):
            raise Problem(429, "the open requests hold all of the memory that they may; try again", code="queue_full")

    def give_back(self) -> None:
        with self._admission.lock:
            self._admission.taken_memory -= sum(self._held.values())
            self._admission.taken_places -= self._places
            self._is_open = False

    def _take(self, purpose: str, size: int, bound: int) -> bool:
        """A request that is alone always has room."""
        admission = self._admission
        with admission.lock:
            is_alone = admission.taken_memory == sum(self._held.values())
            fits = is_alone or admission.taken_memory - self._held.get(purpose, 0) + size <= bound
            if fits and self._is_open:  # its thread may outlive it
                self._set(purpose, size)
        return fits

    def _set(self, purpose: str, size: int) -> None:
        self._admission.taken_memory += size - self._held.get(purpose, 0)
        self._held[purpose] = size
