"""One generation in progress: all the state that changes belongs here."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from qwen_runtime.backend.base import Floats, Shortlist, check_finite
from qwen_runtime.engine.constraint import Constraint
from qwen_runtime.engine.drafting import Drafter
from qwen_runtime.engine.sampling import Alternatives, Sampler, likeliest, log_softmax
from qwen_runtime.engine.work import Work
from qwen_runtime.options import Options
from qwen_runtime.text.parser import Part
from qwen_runtime.text.reply import Reply

_LONGEST_CHARACTER = 4  # in tokens


class Piece(NamedTuple):
    """A generated token, and the text that became final with it."""

    token: int
    text: str
    parts: list[Part]  # more of the same text, by field
    decoded: int | None  # see Reply.decoded
    logprob: float | None = None  # the model's own, before bias, penalties, constraint and temperature
    alternatives: Alternatives = ()


class Request(Work):
    """`thought_end` is the ids that close a think block whose budget is spent."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        reply: Reply,
        stop_ids: Collection[int],
        context: int,
        sampled_ids: int,
        constraint: Constraint | None = None,
        thought_end: Sequence[int] = (),
    ) -> None:
        super().__init__(prompt, min(len(prompt) + options.max_new_tokens, context))
        self.options, self.reply, self.stop_ids = options, reply, stop_ids
        self.pieces: deque[Piece] = deque()
        self.first_token_at = self.last_token_at = self.started_at
        self.thinking_tokens = 0
        self._sampled_ids, self._constraint, self._thought_end = sampled_ids, constraint, thought_end
        self._forced: list[int] = []
        self._sampler = Sampler(options, prompt)
        self._drafter = Drafter(self.tokens) if options.speculate else None
        self._end_thinking_if_due()

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    @property
    def next_row(self) -> int:
        return len(self.tokens) - 1

    def draft(self, cost: float) -> list[int]:
        return self._drafter.propose(self.max_length - len(self.tokens) - 1, cost) if self._drafter else []

    def take(self, rows: Floats, draft: list[int], shortlist_of: Callable[[int], Shortlist | None]) -> int:
        """Sample each row as if there were no draft, and go on while the draft agrees."""
        accepted = 0
        while accepted < len(rows) and self.finish_reason is None:
            token = self.advance(rows[accepted, : self._sampled_ids], shortlist_of(accepted))
            if self.finish_reason is not None or draft[accepted : accepted + 1] != [token]:
                break
            accepted += 1
        return accepted

    def advance(self, logits: Floats, shortlist: Shortlist | None = None) -> int:
        """Sample the next token from these logits, which are overwritten, and commit it."""
        if shortlist is None or math.isnan(shortlist.bound):
            check_finite(logits)
        wanted = self.options.logprobs
        logprobs = log_softmax(logits) if wanted is not None else None
        may_stop = len(self.tokens) - self.prompt_tokens >= self.options.min_tokens
        token = self._forced.pop(0) if self._forced else self._choose(logits, shortlist, may_stop)
        complete = self._constraint is not None and self._constraint.accept(token)
        self.tokens.append(token)
        if self._drafter is not None:
            self._drafter.observe()

        is_stop_id = token in self.stop_ids
        ended = complete or is_stop_id or len(self.tokens) >= self.max_length
        self.thinking_tokens += self.reply.thinking
        text, parts = self.reply.push(None if is_stop_id else token, last=ended, may_stop=may_stop)
        self._end_thinking_if_due()
        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self.prompt_tokens + 1:
            self.first_token_at = self.last_token_at

        piece = Piece(token, text, parts, self.reply.decoded)
        if logprobs is not None:
            piece = piece._replace(logprob=float(logprobs[token]), alternatives=likeliest(logprobs, wanted or 0))
        self.pieces.append(piece)
        if complete or is_stop_id or self.reply.stop_string:
            self.finish_reason = "stop"
        elif ended:
            self.finish_reason = "length"
        return token

    def _choose(self, logits: Floats, shortlist: Shortlist | None, may_stop: bool) -> int:
        if self._constraint is not None:
            self._constraint.mask(logits)
            shortlist = None
        if not may_stop:
            ends = [token for token in self.stop_ids if token < len(logits)]
            if np.isfinite(logits).sum() > np.isfinite(logits[ends]).sum():  # a constraint may allow nothing else
                logits[ends], shortlist = -np.inf, None
        return self._sampler.sample(logits, shortlist)

    def _end_thinking_if_due(self) -> None:
        budget = self.options.thinking_budget
        if budget is None or self._forced or not self.reply.thinking or self.thinking_tokens < budget:
            return
        # A character that is begun may end first. Only a constraint makes sure that it ever does.
        overdue = self._constraint is None and self.thinking_tokens >= budget + _LONGEST_CHARACTER
        if self.reply.decoded is not None or overdue:
            self._forced = list(self._thought_end)
