"""Where drafts come from. A draft can save steps, and cannot change an answer."""

from abc import ABC, abstractmethod

from qwen_runtime.engine.work import Work
from qwen_runtime.runners.base import Floats


class Proposer(ABC):
    """It learns of a work from the first call that names it."""

    wants_hidden = False

    def rest(self) -> None:
        """No work is running, so let go of any file."""
        return None

    def recover(self) -> None:
        """An exception may have cut any call short. Every work is about to be closed."""
        return None

    @abstractmethod
    def propose(self, works: list[Work], cost: float) -> list[list[int]]:
        """For each, guesses at its next tokens, for as long as the chance that all are right is above `cost`."""

    @abstractmethod
    def commit(self, work: Work, start: int, hidden: Floats | None) -> None:
        """A span of it has run, of its prompt too. `hidden` has the states from `start` on, if they are wanted."""

    @abstractmethod
    def close(self, work: Work) -> None:
        """Must bear being called twice. A work that was put back, or whose step was interrupted, comes again."""
