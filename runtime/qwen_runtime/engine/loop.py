"""The one generation loop: schedule, propose, forward, sample, commit."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import NamedTuple

from qwen_runtime.engine.proposer import Proposer
from qwen_runtime.engine.scheduler import Running, Scheduler
from qwen_runtime.engine.work import Work
from qwen_runtime.runners.base import Kind, Output, Pace, Runner, Span

_IDLE_SECONDS = 0.004  # between looks at the tower, if all that runs is waiting for it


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
        if feeds:
            self._run(feeds)
        elif self._scheduler.running:
            time.sleep(_IDLE_SECONDS)
        self._release()
        self.steps += 1

    def _feeds(self) -> list[_Feed]:
        decoding = self._scheduler.decoding()
        pace = self._runner.pace(len(decoding))
        self._proposing.update(each.work for each in self._scheduler.running if each.work.speculates)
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
        sight = work.images.sight(place.start, len(tokens)) if work.images else None
        wants_hidden = work.speculates and self._proposer.wants_hidden
        return _Feed(
            running, Span(kind, place, tokens, rows, work.wants, work.adapter, sight, None, wants_hidden), draft
        )

    def _propose(self, decoding: list[Running], pace: Pace) -> dict[Running, list[int]]:
        """Not for a recurrent state on stock kernels that is catching up after a wrong draft, or it might never."""
        asked = [each for each in decoding if each.work.speculates and len(each.missing) == 1]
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

    def _run(self, feeds: list[_Feed]) -> None:
        self._is_torn = False  # a forward pass changes nothing that is relied on, so it can just be run again
        try:
            with self._using_weights:
                outputs = self._runner.forward([feed.span for feed in feeds])
        except Exception as error:
            if len(feeds) == 1:
                feeds[0].running.work.fail(error)
            else:  # one at a time, to find whose failure it is
                for feed in feeds:
                    self._run([feed])
            self._is_torn = True
            return
        self._is_torn = True
        for feed, output in zip(feeds, outputs, strict=True):
            self._commit(feed, output)

    def _commit(self, feed: _Feed, output: Output) -> None:
        work, claim, start = feed.running.work, feed.running.claim, feed.span.place.start
        try:
            accepted = work.take(output.rows, feed.draft)
        except Exception as error:
            return work.fail(error)
        self._cache.commit(claim, work.keys(feed.span.tokens, start), unwanted=len(feed.draft) - accepted)
        work.computed_tokens = len(claim.tokens)
        if work.speculates:
            self._proposer.commit(work, start, output.hidden)

    def _release(self) -> None:
        self._scheduler.release_finished()
        for work in self._proposing - {each.work for each in self._scheduler.running}:
            self._proposer.close(work)
            self._proposing.discard(work)
