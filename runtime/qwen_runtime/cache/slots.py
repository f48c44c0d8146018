"""A pool that gives each sequence a slot, and grows the slots' number and capacity as they are needed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from qwen_runtime.cache.base import Claim, Page, Pool, common_prefix
from qwen_runtime.cache.store import SlotStore
from qwen_runtime.errors import InputError

_CAPACITY_STEP = 256


@dataclass(eq=False)
class _Slot(Page):
    max_length: int = 0  # of its latest sequence
    lasting: int = 0  # the tokens of that which a next turn is sure to repeat
    closed_at: int = 0


class SlotPool(Pool):
    def __init__(self, store: SlotStore) -> None:
        self.shares_running_prefixes = store.can_copy
        self._store, self._max_slots, self._least_capacity = store, store.budget.slots, store.budget.context or 0
        self._slots: list[_Slot] = []
        self._clock = count(1)

    def occupancy(self) -> tuple[float, float]:
        slots, room = self._slots, max(1, len(self._slots) * self._store.shape[1])
        held, kept = (sum(len(slot.tokens) for slot in slots if slot.users == users) for users in (1, 0))
        return held / room, kept / room

    def preallocate(self) -> None:
        capacity = max(self._least_capacity, self._store.shape[1])
        for slots in range(self._max_slots, 1, -1):
            with suppress(InputError):
                return self._reshape(slots, capacity)
        self._reshape(1, capacity)

    def open(self, claim: Claim, tokens: list[int], reuse: int, resumable: Callable[[int], int]) -> int | None:
        def shared(slot: _Slot) -> int:
            return common_prefix(slot.tokens, tokens[:reuse]) if slot.after == claim.salt else 0

        if (slot := self._find_room(shared, claim.max_length)) is None:
            return None
        source = max([slot, *self._slots], key=shared) if self._store.can_copy else slot
        found = shared(source)
        length = resumable(self._store.resumable(found, len(tokens)))
        slot.tokens = []
        if source is not slot:
            self._store.copy(source.number, slot.number, length)
        slot.after, slot.tokens, slot.users = claim.salt, tokens[:length], 1
        slot.max_length, slot.lasting = claim.max_length, max(claim.marks, default=len(tokens))
        claim.tokens, claim.pages = tokens[:length], [slot]
        return found

    def commit(self, claim: Claim, tokens: list[int]) -> None:
        claim.pages[0].tokens += tokens[: self._room - len(claim.tokens)]

    def close(self, claim: Claim, keep: int) -> None:
        slot = self._slots[claim.pages[0].number]
        slot.users, slot.closed_at = 0, next(self._clock)
        del slot.tokens[keep:]
        self._store.trim(slot.number, len(slot.tokens))

    def recover(self) -> None:
        self._reshape(*self._store.shape)
        for slot in self._slots:
            slot.users = 0

    @property
    def _room(self) -> int:
        """The last place in a slot is the runner's, for a filler."""
        return self._store.shape[1] - 1

    def _find_room(self, shared: Callable[[_Slot], int], length: int) -> _Slot | None:
        """A free slot that can hold this length. None if there will be one when another sequence closes."""
        busy = [slot for slot in self._slots if slot.users]
        if len(busy) == self._max_slots:
            return None
        for number, slots, capacity in self._layouts(busy, shared, length):
            try:
                self._reshape(slots, capacity)
                return self._slots[number]
            except InputError as error:
                failure = error
        if busy:
            return None
        raise failure

    def _layouts(
        self, busy: list[_Slot], shared: Callable[[_Slot], int], length: int
    ) -> Iterator[tuple[int, int, int]]:
        """A slot's number, and the store's shape. Each takes less memory than the last, and forgets more."""
        slots, capacity = self._store.shape
        if length > capacity:  # growing by half keeps the copying rare in a long conversation
            capacity = self._capacity_for(max(length, capacity * 3 // 2))
        free = sorted((slot for slot in self._slots if not slot.users), key=lambda slot: slot.closed_at)
        # Taking one of these loses nothing but an answer that the prompt has dropped, or rewritten.
        if continued := [slot for slot in free if shared(slot) >= min(slot.lasting, len(slot.tokens))]:
            yield max(continued, key=shared).number, slots, capacity
        elif slots < self._max_slots:
            yield slots, slots + 1, capacity
        if free:
            yield free[0].number, slots, capacity
        number = min((slot.number for slot in free), default=slots)
        longest = max([length, *(slot.max_length for slot in busy)])
        yield number, 1 + max([number, *(slot.number for slot in busy)]), self._capacity_for(longest)

    def _capacity_for(self, length: int) -> int:
        if length <= self._least_capacity:
            return self._least_capacity
        return min(-(-length // _CAPACITY_STEP) * _CAPACITY_STEP, self._store.context)

    def _reshape(self, slots: int, capacity: int) -> None:
        self._store.reserve(slots, capacity)
        self._slots = self._slots[:slots] + [_Slot(number) for number in range(len(self._slots), slots)]
        for slot in self._slots:
            del slot.tokens[self._room :]
