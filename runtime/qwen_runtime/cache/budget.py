"""The one budget of memory, for the caches of every model in a process."""

from dataclasses import dataclass
from typing import NamedTuple

from qwen_runtime.errors import InputError

STATES_PER_SEQUENCE = 2  # one to read and one to write
_STATES_PER_SLOT = 4  # with a snapshot of a conversation's prompt, and one of its answer


class Room(NamedTuple):
    states: int
    key_value_bytes: int


@dataclass(frozen=True)
class Budget:
    """One cache's part of it."""

    given: int | None  # the user's bytes for each model
    slots: int
    context: int | None  # if the user has asked for one
    weight_bytes: int = 0  # of all the models
    models: int = 1
    share: float = 1  # of a model's bytes, which it divides with its drafter
    default: int | None = None  # for all the models, where a device has a rule of its own

    def total(self, memory: int) -> int:
        """By default it is half of what the weights leave, which counts as a quarter of the memory at least."""
        if self.given:
            return self.given * self.models
        return self.default or max(memory - self.weight_bytes, memory // 4) // 2

    def room(self, memory: int, state_bytes: int, context_bytes: int) -> Room:
        """Recurrent states get up to half. A default grows to `context_bytes`, for one sequence of the context."""
        own, states = int(self.total(memory) // self.models * self.share), 0
        if state_bytes:
            states = max(STATES_PER_SEQUENCE, min(_STATES_PER_SLOT * self.slots, own // 2 // state_bytes))
        left = own - states * state_bytes
        if self.given and left <= 0:
            raise InputError(f"this model's recurrent state alone takes {own - left} bytes; give more cache bytes")
        return Room(states, min(memory, left if self.given else max(left, context_bytes)))
