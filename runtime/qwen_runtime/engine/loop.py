"""The one generation loop: schedule, propose, forward, sample, commit."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from qwen_runtime.backend.base import Backend, Floats, Span
from qwen_runtime.backend.watch import WeightsWatch
from qwen_runtime.engine.scheduler import Feed, Scheduler
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import QwenOnnxError

CLOSED = "this model is closed; load it again"


class Engine:
    """Has no thread of its own: whichever caller is waiting for a token steps the whole batch."""

    def __init__(self, backend: Backend, max_slots: int, watch: WeightsWatch | None = None) -> None:
        self.backend, self.watch = backend, watch
        self.scheduler = Scheduler(backend, max_slots)
        self.steps = 0
        self._closed = False
        self._turn = threading.Condition()
        self._owner: int | None = None  # the thread that has the backend
        self._process = os.getpid()

    def check_process(self) -> None:
        """A forked child has none of the threads that were using the model."""
        if self._process == os.getpid():
            return
        jobs = self.scheduler.running_requests()
        if self._owner is not None or any(not request.finish_reason for request in [*jobs, *self.scheduler.waiting]):
            raise QwenOnnxError(
                "this process was forked while the model was generating; load a Model after the fork, "
                "or start processes with multiprocessing's spawn"
            )
        self._process, self._turn = os.getpid(), threading.Condition()

    def submit(self, request: Work) -> None:
        if request.finish_reason is None:
            self.scheduler.waiting.append(request)
        if self._closed:
            request.fail(QwenOnnxError(CLOSED))

    def cancel(self, request: Work) -> None:
        request.cancel()
        if self._process == os.getpid():
            with self._turn:
                if self._owner is None:
                    self._rest_if_idle()

    def run_until(self, ready: Callable[[], object]) -> None:
        self.check_process()
        while not ready():
            try:
                with self._turn:
                    # Another thread's step may bring what this one waits for.
                    self._turn.wait_for(lambda: self._owner is None or ready())
                    if ready():
                        return
                    self._owner = threading.get_ident()
                self._step()
            finally:
                self._give_way()

    def step(self) -> None:
        """Return after one more, whichever thread takes it."""
        steps = self.steps
        self.run_until(lambda: self.steps > steps)

    def preallocate(self) -> None:
        with self._exclusive():
            self.backend.preallocate()

    def sweep(self) -> None:
        """Free the places of cancelled requests, without a step."""
        with self._exclusive():
            self.scheduler.release_finished()
            for request in [request for request in list(self.scheduler.waiting) if request.finish_reason]:
                self.scheduler.waiting.remove(request)

    def close(self) -> None:
        """Fail every request, now and later. Returns once no step is running."""
        self._closed = True
        if self._process != os.getpid():
            return
        for _ in range(2):  # the first time ends the callers' loops; the second finds what a step was moving
            for request in [*self.scheduler.waiting, *self.scheduler.running_requests()]:
                request.fail(QwenOnnxError(CLOSED))
            self.sweep()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self.check_process()
        try:
            with self._turn:
                self._turn.wait_for(lambda: self._owner is None)
                self._owner = threading.get_ident()
            yield
        finally:
            self._give_way()

    def _give_way(self) -> None:
        if self._owner == threading.get_ident():
            with self._turn:
                self._rest_if_idle()
                self._owner = None
                self._turn.notify_all()

    def _rest_if_idle(self) -> None:
        if self.watch and all(request.finish_reason for request in self.scheduler.running_requests()):
            self.watch.rest()

    def _step(self) -> None:
        """A failure ends the requests that it touched, and no others."""
        feeds = self.scheduler.plan()
        try:
            outputs = self._forward([feed.span() for feed in feeds]) if feeds else []
        except Exception as error:
            for feed in feeds:
                feed.job.request.fail(error)
        else:
            for feed, logits in zip(feeds, outputs, strict=True):
                try:
                    self._commit(feed, logits)
                except Exception as error:
                    feed.job.request.fail(error)
        self.scheduler.release_finished()
        self.steps += 1

    def _forward(self, spans: list[Span]) -> list[Floats]:
        with self.watch or nullcontext():
            return self.backend.forward(spans)

    def _commit(self, feed: Feed, rows: Floats) -> None:
        request, sequence = feed.job.request, feed.job.sequence
        accepted = request.take(rows, feed.draft, partial(self.backend.shortlist, sequence))
        # Last, so that after a Ctrl-C above, these tokens are just fed again.
        self.backend.commit(sequence, feed.tokens + feed.draft[:accepted])
        request.computed_tokens = len(sequence.cached)
