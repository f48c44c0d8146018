"""The loop, as threads share it. It has no thread of its own: whoever waits for a token steps the whole batch."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from functools import partial

from qwen_runtime.engine.lookup import PromptLookup
from qwen_runtime.engine.loop import Loop
from qwen_runtime.engine.proposer import Proposer
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.scheduler import Scheduler
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.engine.turns import Turns
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.runners.base import Runner
from qwen_runtime.system.watch import WeightsWatch

CLOSED = "this model is closed; load it again"


class Engine:
    def __init__(self, runner: Runner, watch: WeightsWatch | None = None, proposer: Proposer | None = None) -> None:
        self.runner, self.watch = runner, watch
        self.scheduler = Scheduler(runner.cache, runner.store.budget.slots)
        self._proposer = proposer or PromptLookup()
        self._loop = Loop(runner, self.scheduler, self._proposer, watch or nullcontext())
        self._turns, self._process, self._closed = Turns(), os.getpid(), False

    def check_process(self) -> None:
        """A forked child has none of the threads that were using the model."""
        if self._process == os.getpid():
            return
        if self._turns.is_taken or any(not work.finish_reason for work in self.scheduler.works()):
            raise QwenOnnxError(
                "this process was forked while the model was generating; load a Model after the fork, "
                "or start processes with multiprocessing's spawn"
            )
        self._process, self._turns = os.getpid(), Turns()

    def submit(self, work: Work) -> None:
        if work.finish_reason is None:
            self.scheduler.waiting.append(work)
        if self._closed:
            work.fail(QwenOnnxError(CLOSED))

    def cancel(self, works: Sequence[Work]) -> None:
        for work in works:
            work.cancel()
        if self._process == os.getpid():
            self._rest_if_idle()

    def run_until(self, ready: Callable[[], object]) -> None:
        """Another thread's step may bring what this one waits for."""
        self.check_process()
        while not ready():
            self._turns.attempt(self._loop.step)
            self._rest_if_idle()

    def step(self) -> None:
        """Return after one more, whichever thread takes it."""
        steps = self._loop.steps
        self.run_until(lambda: self._loop.steps > steps)

    def finish(self, works: Sequence[Work]) -> None:
        """Leaving early, by any route, cancels them."""
        try:
            for work in works:
                self.submit(work)
            for work in works:
                self.run_until(partial(getattr, work, "finish_reason"))
                if work.error is not None:
                    raise work.error
        finally:
            self.cancel(works)

    def pieces(self, request: Request, on_step: Callable[[], object] = lambda: None) -> Generator[Piece, None, None]:
        """Leaving early, by any route, cancels the request."""
        pieces, given = request.transcript.pieces, 0

        def has_news() -> object:
            on_step()
            return request.finish_reason or given < len(pieces)

        try:
            self.submit(request)
            self.run_until(has_news)
            while given < len(pieces):
                yield pieces[given]
                given += 1
                self.run_until(has_news)
        finally:
            self.cancel([request])
        if request.error is not None:
            raise request.error

    def preallocate(self) -> None:
        """Settle the cache's size now, and not request by request. Memory is still taken as it is used."""
        self._alone(self.runner.cache.pool.preallocate)

    def sweep(self) -> None:
        self._alone(self._loop.sweep)

    def close(self) -> None:
        """Fail every work, now and later. Returns once no step is running."""
        self._closed = True
        if self._process != os.getpid():
            return
        for _ in range(2):  # the first time ends the callers' loops; the second finds what a step was moving
            for work in self.scheduler.works():
                work.fail(QwenOnnxError(CLOSED))
            self.sweep()

    def _alone(self, action: Callable[[], None]) -> None:
        self.check_process()
        self._turns.take(action)
        self._rest_if_idle()

    def _rest_if_idle(self) -> None:
        """Called after each turn, so whoever has the turn now will call it too."""
        if self.watch and all(each.work.finish_reason for each in self.scheduler.running):
            self._turns.attempt(self._rest, wait=False)

    def _rest(self) -> None:
        assert self.watch
        self.watch.rest()
        self._proposer.rest()
