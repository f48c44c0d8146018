"""One generation in progress, as tokens: a sampler, a mask and stop ids. Its text is its transcript's business."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from qwen_runtime.engine.constraint import Constraint
from qwen_runtime.engine.sampling import Sampler, likeliest, log_softmax
from qwen_runtime.engine.transcript import Chosen, Transcript
from qwen_runtime.engine.work import Work
from qwen_runtime.options import Options
from qwen_runtime.runners.base import Floats, Row, Shortlist, Want, check_finite


class Request(Work):
    """A token exists once it is in `_chosen`. All else follows from those, and `recover` works it out again."""

    def __init__(
        self,
        prompt: list[int],
        marks: Sequence[int],
        options: Options,
        transcript: Transcript,
        stop_ids: Collection[int],
        context: int,
        sampled_ids: int,
        constraint: Constraint | None,
    ) -> None:
        super().__init__(prompt, min(len(prompt) + options.max_new_tokens, context), marks)
        self.options, self.transcript, self.speculates = options, transcript, options.speculate
        self.wants = Want.SHORTLIST if constraint is None else Want.LOGITS  # a shortlist is made before any mask
        self.first_token_at = self.last_token_at = self.started_at
        self.drafted_tokens = self.accepted_tokens = 0
        self._stop_ids, self._sampled_ids, self._unused_constraint = stop_ids, sampled_ids, constraint
        self._chosen: list[tuple[Chosen, int]] = []  # each with how many random numbers had been drawn by then
        self._begin()

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    @property
    def next_row(self) -> int:
        return len(self.tokens) - 1

    def take(self, rows: list[Row], draft: list[int]) -> int:
        """Sample each row as if there were no draft, and go on while the draft agrees."""
        accepted = 0
        self.drafted_tokens += len(draft)
        while accepted < len(rows) and self.finish_reason is None:
            token = self.advance(rows[accepted])
            if self.finish_reason is not None or draft[accepted : accepted + 1] != [token]:
                break
            accepted += 1
            self.accepted_tokens += 1
        return accepted

    def may_choose(self, token: int) -> bool:
        return token < self._sampled_ids

    def guesser(self) -> Callable[[Shortlist], int]:
        return partial(self._sampler.copy().guess, vocabulary=self._sampled_ids)

    def advance(self, row: Row) -> int:
        chosen = self._choose(row)
        self.last_token_at = time.perf_counter()
        if not self._chosen:
            self.first_token_at = self.last_token_at
        self._chosen.append((chosen, self._sampler.draws))
        self._follow(chosen)
        return chosen.token

    def recover(self) -> None:
        del self.tokens[self.prompt_tokens :]
        self.transcript.rewind()
        self._begin()
        for chosen, draws in self._chosen:
            self._sampler.skip_to(draws)
            self._follow(chosen)

    @property
    def _may_stop(self) -> bool:
        return len(self.tokens) - self.prompt_tokens >= self.options.min_tokens

    def _begin(self) -> None:
        self._sampler = Sampler(self.options, self.tokens)
        self._constraint = self._unused_constraint and self._unused_constraint.copy()
        self._forced = self.transcript.due_tokens(self._constraint is not None)

    def _choose(self, row: Row) -> Chosen:
        if row.shortlist is None or math.isnan(row.shortlist.bound):
            check_finite(self._logits(row))
        wanted = self.options.logprobs
        logprobs = None if wanted is None else log_softmax(self._logits(row))  # before sampling overwrites them
        token = self._forced[0] if self._forced else self._sample(row)
        if logprobs is None:
            return Chosen(token)
        return Chosen(token, float(logprobs[token]), likeliest(logprobs, wanted or 0))

    def _sample(self, row: Row) -> int:
        shortlist = row.shortlist if self._may_stop else None
        if shortlist and (token := self._sampler.sample_shortlist(shortlist, self._sampled_ids)) is not None:
            return token
        logits = self._logits(row)
        barred = [] if self._may_stop else [token for token in self._stop_ids if token < len(logits)]
        if self._constraint is not None:
            self._constraint.mask(logits)
        if barred and np.isfinite(logits).sum() > np.isfinite(logits[barred]).sum():  # a mask may allow nothing else
            logits[barred] = -np.inf
        return self._sampler.sample(logits)

    def _logits(self, row: Row) -> Floats:
        return row.logits()[: self._sampled_ids]

    def _follow(self, chosen: Chosen) -> None:
        token, may_stop = chosen.token, self._may_stop
        complete = self._constraint is not None and self._constraint.accept(token)
        if self._forced:
            del self._forced[0]
        else:
            self._sampler.count(token)
        self.tokens.append(token)
        is_stop_id = token in self._stop_ids
        ended = complete or is_stop_id or len(self.tokens) >= self.max_length
        self.transcript.push(chosen, silent=is_stop_id, last=ended, may_stop=may_stop)
        self._forced = self._forced or self.transcript.due_tokens(self._constraint is not None)
        if complete or is_stop_id or self.transcript.stop_string:
            self.finish_reason = "stop"
        elif ended:
            self.finish_reason = "length"
