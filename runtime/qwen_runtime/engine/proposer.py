"""Where drafts come from. A draft can save steps, and cannot change an answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from qwen_runtime.backend.base import Floats
from qwen_runtime.engine.work import Work


class Proposer(ABC):
    def listener(self, work: Work) -> Callable[[int, Floats], None] | None:
        """For the hidden states of its next span, in its prompt too. It is then closed, even if never opened."""
        return None

    def rest(self) -> None:
        """No work is running, so let go of any file."""
        return None

    def recover(self) -> None:
        """An exception may have cut any call short. Every work is about to be closed."""
        return None

    @abstractmethod
    def open(self, work: Work) -> None:
        """Its prompt has been read. A work that was put back, or whose step was interrupted, is opened again."""

    @abstractmethod
    def propose(self, works: list[Work], cost: float) -> list[list[int]]:
        """For each, guesses at its next tokens, for as long as the chance that all are right is above `cost`."""

    @abstractmethod
    def commit(self, work: Work) -> None:
        """It has new tokens."""

    @abstractmethod
    def close(self, work: Work) -> None:
        """Must bear being called twice, or after an `open` that was cut short."""
