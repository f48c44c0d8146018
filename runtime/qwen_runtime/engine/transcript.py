"""The text side of a request. It is told each token, and says whether the text calls for an end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from qwen_runtime.engine.sampling import Alternatives
from qwen_runtime.text.parser import Part
from qwen_runtime.text.reply import Delta, Reply, deltas_of

_LONGEST_CHARACTER = 4  # in tokens


class Chosen(NamedTuple):
    token: int
    logprob: float | None = None  # the model's own, before bias, penalties, constraint and temperature
    alternatives: Alternatives = ()


class Piece(NamedTuple):
    """A generated token, and the text that became final with it."""

    token: int
    logprob: float | None
    alternatives: Alternatives
    text: str
    parts: list[Part]  # more of the same text, by field
    decoded: int | None  # see Reply.decoded


class Transcript:
    """`thought_end` is the ids that close a think block whose budget is spent."""

    def __init__(self, new_reply: Callable[[], Reply], thinking_budget: int | None, thought_end: Sequence[int]) -> None:
        self.pieces: list[Piece] = []  # only ever grows, so any thread may read it
        self._new_reply, self._budget, self._thought_end = new_reply, thinking_budget, thought_end
        self.rewind()

    @property
    def stop_string(self) -> str:
        """The one that ended it, if any."""
        return self._reply.stop_string

    def rewind(self) -> None:
        """It will be told its tokens again, from the first."""
        self._reply, self._told, self.thinking_tokens = self._new_reply(), 0, 0

    def push(self, chosen: Chosen, silent: bool, last: bool, may_stop: bool) -> None:
        if self._reply.thinking:
            self.thinking_tokens += 1
        text, parts = self._reply.push(None if silent else chosen.token, last=last, may_stop=may_stop)
        if self._told == len(self.pieces):
            self.pieces.append(Piece(*chosen, text, parts, self._reply.decoded))
        self._told += 1

    def due_tokens(self, constrained: bool) -> list[int]:
        """Those that must come next, to end its thinking."""
        if self._budget is None or not self._reply.thinking or self.thinking_tokens < self._budget:
            return []
        # A character that is begun may end first. Only a constraint makes sure that it ever does.
        overdue = not constrained and self.thinking_tokens >= self._budget + _LONGEST_CHARACTER
        return list(self._thought_end) if self._reply.decoded is not None or overdue else []


def deltas_in(*pieces: Piece) -> list[Delta]:
    return list(deltas_of(part for piece in pieces for part in piece.parts))
