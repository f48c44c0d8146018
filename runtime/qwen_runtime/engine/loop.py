"""The one generation loop: schedule, propose, forward, sample, commit."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import NamedTuple

from qwen_runtime.backend.base import Kind, Output, Pace, Runner, Span
from qwen_runtime.engine.proposer import Proposer
from qwen_runtime.engine.scheduler import Running, Scheduler
from qwen_runtime.engine.work import Work


class _Feed(NamedTuple):
    """One work's part of a step."""

    running: Running
    span: Span
    draft: list[int]  # the span's last tokens


class Loop:
    """For one thread at a time. `using_weights` is entered around each forward pass."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, proposer: Proposer, using_weights: AbstractContextManager[None]
    ) -> None:
        self.steps = 0
        self._runner, self._cache, self._scheduler = runner, runner.cache, scheduler
        self._proposer, self._using_weights = proposer, using_weights
        self._proposing: set[Work] = set()
        self._listened_to: set[Work] = set()
        self._is_torn = False

    def step(self) -> None:
        """A failure ends the works that it touched, and no others."""
        self._wholly(self._step)

    def sweep(self) -> None:
        """Free the places of cancelled works, without a step."""
        self._wholly(self._release)
        self._scheduler.drop_finished_waiting()

    def _wholly(self, change: Callable[[], None]) -> None:
        """Ctrl-C can land anywhere. What it leaves half done is mended here, before anything relies on it."""
        if self._is_torn:
            self._scheduler.recover()
            self._proposer.recover()
            self._release()
        self._is_torn = True
        change()
        self._is_torn = False

    def _step(self) -> None:
        self._scheduler.schedule()
        feeds = self._feeds()
        self._is_torn = False  # a forward pass changes nothing that is relied on, so it can just be run again
        outputs = self._forward(feeds) if feeds else {}
        self._is_torn = True
        for feed in feeds:
            if feed.running in outputs:
                self._commit(feed, outputs[feed.running])
        self._release()
        self.steps += 1

    def _feeds(self) -> list[_Feed]:
        decoding = [each for each in self._scheduler.running if not each.is_reading]
        pace = self._runner.pace(len(decoding))
        drafts = self._propose(decoding, pace)
        feeds = []
        for each in decoding:
            draft = drafts.get(each, [])
            feeds.append(self._feed(each, Kind.GUESSES if draft else Kind.DECODE, each.missing, draft))
        for each, chunk in self._scheduler.prompt_chunks(pace):
            feeds.append(self._feed(each, Kind.PROMPT, chunk, []))
        return feeds

    def _feed(self, running: Running, kind: Kind, sure: list[int], draft: list[int]) -> _Feed:
        work, place, tokens = running.work, self._cache.place(running.claim), sure + draft
        rows = max(0, place.start + len(tokens) - work.next_row)
        if listener := self._proposer.listener(work) if work.speculates else None:
            self._listened_to.add(work)
        return _Feed(running, Span(kind, place, tokens, rows, work.wants, work.adapter, hidden_to=listener), draft)

    def _propose(self, decoding: list[Running], pace: Pace) -> dict[Running, list[int]]:
        """Not for a recurrent state on stock kernels that is catching up after a wrong draft, or it might never."""
        asked = [each for each in decoding if each.work.speculates and len(each.missing) == 1]
        for each in asked:
            if each.work not in self._proposing:
                self._proposing.add(each.work)
                self._proposer.open(each.work)
        drafts = {}
        for each, guesses in zip(
            asked, self._proposer.propose([each.work for each in asked], pace.draft_cost), strict=True
        ):
            length = len(each.work.tokens)
            guesses = list(takewhile(each.work.may_choose, guesses))
            draft = guesses[: min(each.work.max_length - length - 1, pace.longest_draft)]
            if draft and self._cache.grow(each.claim, length + len(draft)):
                drafts[each] = draft
        return drafts

    def _forward(self, feeds: list[_Feed]) -> dict[Running, Output]:
        """Those that have failed get no output."""
        try:
            with self._using_weights:
                spans = {feed.running: span for feed in feeds if (span := self._completed(feed))}
                return dict(zip(spans, self._runner.forward(list(spans.values())) if spans else [], strict=True))
        except Exception as error:
            for feed in feeds:
                feed.running.work.fail(error)
            return {}

    def _completed(self, feed: _Feed) -> Span | None:
        try:
            return feed.running.work.completed(feed.span)
        except Exception as error:  # one request's image must not end the others
            feed.running.work.fail(error)
            return None

    def _commit(self, feed: _Feed, output: Output) -> None:
        work, claim = feed.running.work, feed.running.claim
        try:
            accepted = work.take(output, feed.draft)
        except Exception as error:
            return work.fail(error)
        self._cache.commit(
            claim, work.keys(feed.span.tokens, feed.span.place.start), unwanted=len(feed.draft) - accepted
        )
        work.computed_tokens = len(claim.tokens)
        if work in self._proposing:
            self._proposer.commit(work)

    def _release(self) -> None:
        self._scheduler.release_finished()
        for work in (self._proposing | self._listened_to) - {each.work for each in self._scheduler.running}:
            self._proposer.close(work)
            self._proposing.discard(work)
            self._listened_to.discard(work)
