"""Drafts from a model's own MTP head, whose position n reads token n + 1 and the model's hidden state at n."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from qwen_runtime.backend.base import Floats, Runner, Span
from qwen_runtime.backend.drafters import Drafter
from qwen_runtime.backend.pacing import PREFILL_CHUNK
from qwen_runtime.engine.model_drafts import Follower, ModelDrafts
from qwen_runtime.engine.work import Work


@dataclass
class _States:
    unread: dict[int, Floats] = field(default_factory=dict)  # the model's, by position
    guessed: Floats | None = None  # the head's own, after its latest guess

    def hear(self, start: int, rows: Floats) -> None:
        """Those that followed wrong guesses are replaced before they are needed."""
        self.unread.update(enumerate(rows.copy(), start))

    def hear_head(self, _: int, rows: Floats) -> None:
        self.guessed = rows


class HeadDrafts(ModelDrafts):
    def __init__(self, target: Runner, drafter: Drafter) -> None:
        super().__init__(target, drafter)
        self._states: dict[Work, _States] = {}
        # For a position that the model took from its cache, and the head's has lost. It only makes guesses worse.
        self._blank = np.zeros(self.runner.session.metadata.hidden_size, np.float32)

    def listener(self, work: Work) -> Callable[[int, Floats], None] | None:
        if self._has_failed:
            return None
        states = self._states.setdefault(work, _States())
        if len(states.unread) >= PREFILL_CHUNK:  # or they would take as much memory as the cache
            end = min(work.computed_tokens, len(work.tokens) - 2)
            self._guarded(lambda: self._catch_up(self._follower(work), end))
            states.unread = {position: row for position, row in states.unread.items() if position >= end}
        return states.hear

    def close(self, work: Work) -> None:
        self._states.pop(work, None)
        super().close(work)

    def _tokens(self, work: Work) -> list[int]:
        return work.tokens[1:]

    def _completed(self, follower: Follower, span: Span) -> Span:
        states, start = self._states.setdefault(follower.work, _States()), span.place.start
        if follower.guesses:
            return span._replace(hidden=states.guessed, hidden_to=states.hear_head)
        rows = [states.unread.pop(position, self._blank) for position in range(start, start + len(span.tokens))]
        return span._replace(hidden=np.array(rows), hidden_to=states.hear_head)
