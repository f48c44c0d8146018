"""The one generation loop: schedule, propose, forward, sample, commit."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from qwen_runtime.backend.base import Backend, Floats, Span, check_finite
from qwen_runtime.backend.watch import WeightsWatch
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.scheduler import Feed, Scheduler
from qwen_runtime.errors import QwenOnnxError

_SCORING_CHUNK = 256


class Engine:
    """Has no thread of its own: whichever caller is waiting for a token steps the whole batch."""

    def __init__(self, backend: Backend, max_slots: int, watch: WeightsWatch | None = None) -> None:
        self.backend, self.watch = backend, watch
        self.scheduler = Scheduler(backend, max_slots)
        self._sampled_ids = backend.metadata.sampled_ids or backend.metadata.vocab_size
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

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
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
        with self._exclusive():
            self._step()

    def preallocate(self) -> None:
        with self._exclusive():
            self.backend.preallocate()

    def score(self, ids: list[int], chunk: int = _SCORING_CHUNK) -> list[Floats]:
        """Logits at every position, a [tokens, vocabulary] array for each chunk."""
        with self._exclusive():
            self.scheduler.release_finished()
            while (sequence := self.backend.open(ids, len(ids), reuse=0)) is None:
                self._step()
            try:
                parts = []
                for start in range(0, len(ids), chunk):
                    tokens = ids[start : start + chunk]
                    parts.append(self._forward([Span(sequence, start, tokens, len(tokens))])[0].copy())
                    check_finite(parts[-1])
                    self.backend.commit(sequence, tokens)
                return parts
            finally:
                self.backend.close(sequence, forget=True)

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

    def _forward(self, spans: list[Span]) -> list[Floats]:
        with self.watch or nullcontext():
            return self.backend.forward(spans)

    def _commit(self, feed: Feed, logits: Floats) -> None:
        """Sample each row as if there were no draft, and go on while the draft agrees."""
        request, draft, accepted = feed.job.request, feed.draft, 0
        while accepted < len(logits) and request.finish_reason is None:
            shortlist = self.backend.shortlist(feed.job.sequence, accepted)
            token = request.advance(logits[accepted, : self._sampled_ids], shortlist)
            if request.finish_reason is not None or draft[accepted : accepted + 1] != [token]:
                break
            accepted += 1
        # Last, so that after a Ctrl-C above, these tokens are just fed again.
        self.backend.commit(feed.job.sequence, feed.tokens + draft[:accepted])
