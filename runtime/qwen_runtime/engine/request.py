"""One generation in progress: all the state that changes belongs here."""

import math
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from qwen_runtime.backend.base import Floats, Shortlist, check_finite
from qwen_runtime.engine.constraint import Constraint
from qwen_runtime.engine.drafting import Drafter
from qwen_runtime.engine.sampling import Sampler, log_softmax, top_ids
from qwen_runtime.options import Options
from qwen_runtime.text.parser import Part
from qwen_runtime.text.reply import Reply


class Piece(NamedTuple):
    """A generated token, and the text that became final with it."""

    token: int
    text: str
    parts: list[Part]  # more of the same text, by field
    decoded: int | None  # see Reply.decoded
    logprob: float | None = None  # the model's own, before penalties, constraint and temperature
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids, with theirs


class Request:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        reply: Reply,
        stop_ids: Collection[int],
        context: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.logprobs: int | None = None  # how many alternatives each piece carries, if any logprobs are wanted
        self.options = options
        self.tokens = list(prompt)
        self.prompt_tokens = len(prompt)
        self.max_length = min(len(prompt) + options.max_new_tokens, context)
        self.cached_tokens = 0
        self._started = False
        self.pieces: deque[Piece] = deque()
        self.finish_reason: str | None = None  # stop, length, cancelled or error; set after the last piece
        self.error: BaseException | None = None
        self.started_at = self.first_token_at = self.last_token_at = time.perf_counter()
        self._reply, self._constraint = reply, constraint
        self.stop_ids = stop_ids
        self._sampler = Sampler(options, prompt)
        self._drafter = Drafter(self.tokens) if options.speculate else None

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    def start(self, cached_tokens: int) -> None:
        if not self._started:  # resuming is no new start
            self._started, self.cached_tokens, self.started_at = True, cached_tokens, time.perf_counter()

    def draft(self, cost: float) -> list[int]:
        """Guesses at the tokens after the last one, as far as they are worth their cost. None is a plain step."""
        return self._drafter.propose(self.max_length - len(self.tokens) - 1, cost) if self._drafter else []

    def advance(self, logits: Floats, shortlist: Shortlist | None = None) -> int:
        """Sample the next token from these logits, which are overwritten, and commit it."""
        if shortlist is None or math.isnan(shortlist.bound):
            check_finite(logits)
        logprobs = log_softmax(logits) if self.logprobs is not None else None
        if self._constraint is not None:
            self._constraint.mask(logits)
        token = self._sampler.sample(logits, shortlist if self._constraint is None else None)
        complete = self._constraint is not None and self._constraint.accept(token)
        self.tokens.append(token)
        if self._drafter is not None:
            self._drafter.observe()
        is_stop_id = token in self.stop_ids
        ended = complete or is_stop_id or len(self.tokens) >= self.max_length
        text, parts = self._reply.push(None if is_stop_id else token, last=ended)
        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self.prompt_tokens + 1:
            self.first_token_at = self.last_token_at
        piece = Piece(token, text, parts, self._reply.decoded)
        self.pieces.append(piece if logprobs is None else self._scored(piece, logprobs))
        if complete or is_stop_id or self._reply.stopped:
            self.finish_reason = "stop"
        elif ended:
            self.finish_reason = "length"
        return token

    def _scored(self, piece: Piece, logprobs: Floats) -> Piece:
        best = top_ids(logprobs, self.logprobs).tolist() if self.logprobs else []
        ranked = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: -pair[1])
        return piece._replace(logprob=float(logprobs[piece.token]), alternatives=tuple(ranked[: self.logprobs]))

    def cancel(self) -> None:
        """Safe from any thread; the slot is freed at the next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def fail(self, error: BaseException) -> None:
        if self.finish_reason is None:
            self.error, self.finish_reason = error, "error"
