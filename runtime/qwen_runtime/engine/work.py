"""What the scheduler runs: some tokens, and something to do with the model's output after them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from qwen_runtime.backend.base import Floats, Shortlist


class Work(ABC):
    stays_cached = True  # for later requests, once it has ended

    def __init__(self, tokens: list[int], max_length: int) -> None:
        self.tokens, self.max_length = list(tokens), max_length
        self.prompt_tokens = len(tokens)
        self.cached_tokens = self.computed_tokens = 0  # at its start, and by now
        self.finish_reason: str | None = None  # stop, length, cancelled or error; set after the last output
        self.error: BaseException | None = None
        self.started_at = time.perf_counter()
        self._started = False

    @property
    @abstractmethod
    def next_row(self) -> int:
        """The first position whose output it still needs. Those before may come from the cache."""

    @abstractmethod
    def take(self, rows: Floats, draft: list[int], shortlist_of: Callable[[int], Shortlist | None]) -> int:
        """Use the outputs from next_row on, which may be overwritten. Returns how much of the draft was right."""

    def draft(self, cost: float) -> list[int]:
        """Guesses at the tokens after the last one, as far as they are worth their cost. None is a plain step."""
        return []

    def start(self, cached_tokens: int) -> None:
        if not self._started:  # resuming is no new start
            self._started, self.cached_tokens, self.started_at = True, cached_tokens, time.perf_counter()

    def cancel(self) -> None:
        """Safe from any thread; the slot is freed at the next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def fail(self, error: BaseException) -> None:
        if self.finish_reason is None:
            self.error, self.finish_reason = error, "error"
