"""Drafts from a smaller model. Text that is being copied is still left to prompt lookup, which is free."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qwen_runtime.cache.base import Claim
from qwen_runtime.engine.draft_plan import LONGEST_DRAFT, Odds, Planner
from qwen_runtime.engine.lookup import PromptLookup
from qwen_runtime.engine.proposer import Proposer
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.parts.drafter import Drafter
from qwen_runtime.runners.base import Floats, Kind, Runner, Shortlist, Span, Want
from qwen_runtime.runners.pacing import PREFILL_CHUNK

_PLAIN_EVERY = 64  # rounds, one has no drafts, since all costs are judged against such a step

_log = logging.getLogger("qwen_runtime")


@dataclass(eq=False)
class Follower:
    """One work, as the drafter has it. Guesses are written past the end of its claim, and never committed."""

    work: Work
    odds: Odds
    claim: Claim | None = None
    guesses: list[int] = field(default_factory=list)
    guessed_at: int = 0  # the work's length then
    # For an MTP head: the model's hidden states by position, and its own after its latest guess.
    unread: dict[int, Floats] = field(default_factory=dict)
    own_hidden: Floats | None = None


class ModelDrafts(Proposer):
    def __init__(self, target: Runner, drafter: Drafter) -> None:
        self.runner = drafter.open(target.kernels)
        self._context = self.runner.store.context
        self._target, self._watch, self._cache = target, drafter.watch, self.runner.cache
        self._lookup, self._planner, self.odds = PromptLookup(), Planner(), Odds()
        self._followers: dict[Work, Follower] = {}
        self._rounds, self._has_failed = 0, False

    def propose(self, works: list[Work], cost: float) -> list[list[int]]:
        if not works or self._has_failed:
            return self._lookup.propose(works, cost)
        self._rounds += 1
        if not (step_seconds := self._target.pace(len(works)).step_seconds) or self._rounds % _PLAIN_EVERY == 0:
            return [[] for _ in works]
        self._planner.begin_round(step_seconds)
        followers = [self._follower(work) for work in works]
        lengths = {each: self._length(each, cost) for each in followers}
        drafts, wanted = self._lookup.propose(works, cost), {}
        for each, length in lengths.items():
            if not length:
                wanted[each] = int(self._planner.affords_trial(self._unread(each)))
            elif len(self._lookup.propose([each.work], each.odds.chance**length)[0]) < length:
                wanted[each] = length
        self._guarded(lambda: self._guess(wanted))
        return [each.guesses[: lengths[each]] or copied for each, copied in zip(followers, drafts, strict=True)]

    def commit(self, work: Work, start: int, hidden: Floats | None) -> None:
        self._lookup.commit(work, start, hidden)
        if follower := self._followers.get(work):
            for guess, token in zip(follower.guesses, work.tokens[follower.guessed_at :], strict=False):
                for odds in (follower.odds, self.odds):
                    odds.observe(guess == token)
                if guess != token:
                    break
            follower.guesses = []

    def close(self, work: Work) -> None:
        self._lookup.close(work)
        if (follower := self._followers.pop(work, None)) and follower.claim:
            self._cache.close(follower.claim, keep=len(follower.claim.tokens))

    def rest(self) -> None:
        self._watch.rest()

    def recover(self) -> None:
        self._followers.clear()
        self._cache.recover()

    def _tokens(self, work: Work) -> list[int]:
        """That the drafter reads."""
        return work.tokens

    def _keys(self, work: Work, tokens: list[int], start: int = 0) -> list[int]:
        """Some of those, as its cache knows them."""
        return work.keys(tokens, start + len(work.tokens) - len(self._tokens(work)))

    def _completed(self, follower: Follower, span: Span) -> Span:
        """With anything else that the drafter reads."""
        return span

    def _follower(self, work: Work) -> Follower:
        if work not in self._followers:
            self._followers[work] = Follower(work, self.odds.for_a_new_request())
        return self._followers[work]

    def _claim(self, follower: Follower) -> Claim | None:
        """With room for its tokens and a draft, unless the drafter has none."""
        tokens = self._tokens(work := follower.work)
        if not 0 < len(tokens) <= self._context - LONGEST_DRAFT:
            return None
        follower.claim = follower.claim or self._cache.open(
            self._keys(work, tokens), self._context, len(tokens) - 1, work.marks, work.salt
        )
        return (
            follower.claim if follower.claim and self._cache.grow(follower.claim, len(tokens) + LONGEST_DRAFT) else None
        )

    def _unread(self, follower: Follower) -> int:
        claim = follower.claim or self._claim(follower)
        return max(0, len(follower.work.tokens) - len(claim.tokens if claim else ()) - LONGEST_DRAFT - 2)

    def _length(self, follower: Follower, cost: float) -> int:
        work, follower.guesses = follower.work, []
        return self._planner.length(
            follower.odds.chance, cost, self._unread(follower), work.max_length - len(work.tokens)
        )

    def _catch_up(self, follower: Follower, end: int | None = None) -> bool:
        """By default, to where one step can read the rest."""
        if (claim := self._claim(follower)) is None:
            return False
        tokens = self._tokens(follower.work)
        if end is None:
            end = len(tokens) - 1 if self._unread(follower) else 0
        while (start := len(claim.tokens)) < end:
            chunk, started = tokens[start : min(end, start + PREFILL_CHUNK, *claim.pauses[:1])], time.perf_counter()
            self._forward({follower: Span(Kind.PROMPT, self._cache.place(claim), chunk, 0)})
            self._planner.tokens_read.add(time.perf_counter() - started, len(chunk))
            self._cache.commit(claim, self._keys(follower.work, chunk, start))
        return True

    def _guess(self, wanted: dict[Follower, int]) -> None:
        wanted = {each: count for each, count in wanted.items() if count and self._catch_up(each)}
        guessers = {each: each.work.guesser() for each in wanted}
        while spans := {each: self._next_span(each) for each, count in wanted.items() if len(each.guesses) < count}:
            started = time.perf_counter()
            for (each, span), shortlist in zip(spans.items(), self._forward(spans), strict=True):
                if not each.guesses and each.claim:
                    self._cache.commit(each.claim, self._keys(each.work, span.tokens, span.place.start))
                    each.guessed_at = len(each.work.tokens)
                each.guesses.append(guessers[each](shortlist))
            self._planner.steps.add(time.perf_counter() - started, 1)

    def _next_span(self, follower: Follower) -> Span:
        assert follower.claim
        place, guesses = self._cache.place(follower.claim), follower.guesses
        if guesses and not place.states:  # a recurrent state has to take them all again
            place, guesses = place._replace(start=place.start + len(guesses) - 1), guesses[-1:]
        return Span(Kind.DECODE, place, guesses[:] or self._tokens(follower.work)[place.start :], 1, Want.SHORTLIST)

    def _forward(self, spans: dict[Follower, Span]) -> list[Shortlist]:
        known = range(self.runner.metadata.vocab_size)  # the model's may be padded further
        readable = [
            self._completed(each, span)._replace(tokens=[token if token in known else 0 for token in span.tokens])
            for each, span in spans.items()
        ]
        with self._watch:
            outputs = self.runner.forward(readable)
        for each, output in zip(spans, outputs, strict=True):
            each.own_hidden = output.hidden
        shortlists = [row.shortlist for output in outputs for row in output.rows if row.shortlist]
        if any(math.isnan(shortlist.bound) for shortlist in shortlists):
            raise QwenOnnxError("it gave non-finite logits")
        return shortlists

    def _guarded(self, action: Callable[[], object]) -> None:
        """The answer does not need the drafter."""
        try:
            action()
        except QwenOnnxError as error:
            _log.warning("the drafter failed, and is no longer used: %s", error)
            self._has_failed = True
