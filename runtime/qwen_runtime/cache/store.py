"""What the cache asks of a runner's memory. Nothing but its store touches that."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.cache.budget import Budget
from qwen_runtime.errors import InputError
from qwen_runtime.system.machine import usable_memory

Bytes = NDArray[np.uint8]


class Store(ABC):
    """Numbered pages of keys and values, and numbered recurrent states, of which the first is blank."""

    context: int  # the longest sequence that it takes

    def __init__(self, cache_type: str, budget: Budget, state_bytes: int, context_bytes: int) -> None:
        self.cache_type, self.budget, self.state_bytes = cache_type, budget, state_bytes
        self.state_count, self._room = budget.room(self.memory_bytes(), state_bytes, context_bytes)

    def memory_bytes(self) -> int:
        """All that there is where it lives, for the weights too."""
        return usable_memory()

    @property
    def size(self) -> int:
        """The bytes that it may take, in its present shape."""
        return self._key_value_bytes + self.state_count * self.state_bytes

    @abstractmethod
    def copy(self, source: int, target: int, tokens: int) -> None:
        """At least the first `tokens` of a page."""

    def undo_guesses(self, state: int, count: int) -> bool:
        """Take the last tokens back out of a state that was just written. False if it cannot."""
        return False

    @property
    @abstractmethod
    def _key_value_bytes(self) -> int: ...


class PageStore(Store):
    """Small pages of one size, which any sequence may use."""

    def __init__(
        self, cache_type: str, budget: Budget, state_bytes: int, page_tokens: int, page_bytes: int, max_positions: int
    ) -> None:
        self.page_tokens, self.page_bytes = page_tokens, page_bytes
        needed, longest = self.pages_for(budget.context or 1), budget.context or max_positions
        super().__init__(cache_type, budget, state_bytes, needed * page_bytes)
        self.page_count = self._room // page_bytes
        if not budget.given:
            self.page_count = min(self.page_count, budget.slots * (self.pages_for(longest) + 1))
        self.context = min(longest, self.page_count * page_tokens)
        if self.page_count < needed:
            raise InputError(
                f"a cache for {needed * page_tokens} tokens takes {needed * page_bytes} bytes, and there is room for "
                f"{self.context} tokens; ask for a smaller context, a narrower cache type or more cache bytes"
            )

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    @property
    def _key_value_bytes(self) -> int:
        return self.page_count * self.page_bytes


class SavingStore(PageStore):
    """Its contents can be kept on disk. What it reads out is valid until the next step."""

    @abstractmethod
    def identity(self) -> str:
        """All that a cached bit follows from, other than a claim's salt and tokens."""

    @abstractmethod
    def read_page(self, number: int) -> Bytes: ...

    @abstractmethod
    def write_page(self, number: int, content: Bytes) -> None: ...

    @abstractmethod
    def read_state(self, number: int) -> Bytes: ...

    @abstractmethod
    def write_state(self, number: int, content: Bytes) -> None: ...


class SlotStore(Store):
    """For kernels that need a sequence in one piece: a page is a whole slot, and all have one capacity."""

    can_copy: bool
    shape = (0, 0)  # its slots, and the tokens that each can hold

    @abstractmethod
    def reserve(self, slots: int, capacity: int) -> None:
        """Keeps as much of what it holds as fits. InputError means that there is no memory."""

    @abstractmethod
    def resumable(self, found: int, prompt_tokens: int) -> int:
        """How many of the tokens that were found its kernels can start after."""

    @abstractmethod
    def trim(self, slot: int, length: int) -> None: ...
