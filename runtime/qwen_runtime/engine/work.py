"""What the scheduler runs: some tokens, and something to do with the model's output after them."""

import hashlib
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

from qwen_runtime.parts.viewer import Images
from qwen_runtime.runners.base import Adapter, Row, Shortlist, Want


class Work(ABC):
    wants = Want.LOGITS
    speculates = False
    adapter: Adapter | None = None
    images: Images | None = None
    cache_salt = b""

    def __init__(self, tokens: list[int], max_length: int, marks: Sequence[int] = ()) -> None:
        self.tokens, self.max_length = list(tokens), max_length
        self.prompt_tokens = len(tokens)
        self.marks = marks  # lengths at which later work is likely to part from it
        self.reusable = max_length  # how many of its tokens are worth keeping in the cache, once it has ended
        self.cached_tokens = self.computed_tokens = 0  # at its start, and by now
        self.finish_reason: str | None = None  # stop, length, cancelled or error; set after the last output
        self.error: BaseException | None = None
        self.started_at = time.perf_counter()
        self._started = False
        self._stand_ins: dict[int, int] = {}  # by position

    @property
    @abstractmethod
    def next_row(self) -> int:
        """The first position whose output it still needs. Those before may come from the cache."""

    @abstractmethod
    def take(self, rows: list[Row], draft: list[int]) -> int:
        """Use the rows from next_row on. Returns how much of the draft was right."""

    @abstractmethod
    def recover(self) -> None:
        """An exception may have cut `take` short, at any point."""

    @property
    def salt(self) -> bytes:
        """Works share a cache only if theirs are the same."""
        return (self.adapter.salt if self.adapter else b"") + self.cache_salt

    def stand_in(self, start: int, count: int, digest: bytes) -> None:
        """Have the cache know these positions by the digest, for what the tokens there do not say."""
        numbers = array("q", hashlib.shake_256(digest).digest(8 * count))
        self._stand_ins.update(enumerate((number | -(2**63) for number in numbers), start))  # no token is negative

    def keys(self, tokens: list[int], start: int = 0) -> list[int]:
        """Some of its tokens, as the cache knows them."""
        if not self._stand_ins:
            return tokens
        return [self._stand_ins.get(position, token) for position, token in enumerate(tokens, start)]

    def can_read(self, start: int, end: int) -> bool:
        """False while the tower has yet to see an image there. If it fails to, so does this work, and no other."""
        try:
            return self.images is None or self.images.are_ready(start, end)
        except Exception as error:
            self.fail(error)
            return False

    def may_choose(self, token: int) -> bool:
        """A drafter's table may have rows of padding that the model's lacks."""
        return True

    def guesser(self) -> Callable[[Shortlist], int]:
        """Picks one guess after another from a drafter's shortlists, as the next tokens are likely to be picked."""
        return lambda shortlist: shortlist.ids[0]

    def start(self, cached_tokens: int) -> None:
        if not self._started:  # resuming is no new start
            self._started, self.cached_tokens, self.started_at = True, cached_tokens, time.perf_counter()

    def cancel(self) -> None:
        """Safe from any thread; the slot is freed at the next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def fail(self, error: BaseException) -> None:
        if self.finish_reason is None:
            self.error, self.finish_reason = error, "error"


def have_ended(works: Sequence[Work]) -> bool:
    return all(work.finish_reason for work in reversed(works))  # the last is the least likely to


def first_error(works: Sequence[Work]) -> BaseException | None:
    return next((work.error for work in works if work.error), None)
