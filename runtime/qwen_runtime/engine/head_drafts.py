"""Drafts from a model's own MTP head, whose position n reads token n + 1 and the model's hidden state at n."""

import numpy as np

from qwen_runtime.engine.model_drafts import Follower, ModelDrafts
from qwen_runtime.engine.work import Work
from qwen_runtime.runners.base import Floats, Span
from qwen_runtime.runners.pacing import PREFILL_CHUNK


class HeadDrafts(ModelDrafts):
    wants_hidden = True

    def commit(self, work: Work, start: int, hidden: Floats | None) -> None:
        super().commit(work, start, hidden)
        if hidden is None or self._has_failed:
            return
        follower = self._follower(work)
        follower.unread.update(enumerate(hidden.copy(), start))  # those after wrong guesses are replaced in time
        if len(follower.unread) >= PREFILL_CHUNK:  # or they would take as much memory as the cache
            end = min(work.computed_tokens, len(work.tokens) - 2)
            self._guarded(lambda: self._catch_up(follower, end))
            follower.unread = {position: row for position, row in follower.unread.items() if position >= end}

    def _tokens(self, work: Work) -> list[int]:
        return work.tokens[1:]

    def _completed(self, follower: Follower, span: Span) -> Span:
        if follower.guesses:
            return span._replace(hidden=follower.own_hidden, wants_hidden=True)
        # For a position that the model took from its cache, and the head's has lost. It only makes guesses worse.
        blank, start = np.zeros(self.runner.metadata.hidden_size, np.float32), span.place.start
        rows = [follower.unread.pop(position, blank) for position in range(start, start + len(span.tokens))]
        return span._replace(hidden=np.array(rows), wants_hidden=True)
