"""Decide which requests run, and what the next step feeds. Touches no tensors."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from qwen_runtime.backend.base import Backend, Pace, Sequence, Span
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import QwenOnnxError

_WORTH_WAITING = 16  # tokens that another prompt is about to compute


@dataclass(eq=False)
class Job:
    """A request that is running."""

    request: Work
    sequence: Sequence
    last_turn: int = 0  # at prefilling

    @property
    def missing(self) -> int:
        """How many of its tokens are not in the cache: one, while it decodes."""
        return len(self.request.tokens) - len(self.sequence.cached)


class Feed(NamedTuple):
    """A job's part of a step."""

    job: Job
    tokens: list[int]
    draft: list[int]

    def span(self) -> Span:
        start, tokens = len(self.job.sequence.cached), self.tokens + self.draft
        return Span(self.job.sequence, start, tokens, max(0, start + len(tokens) - self.job.request.next_row))


class Scheduler:
    def __init__(self, backend: Backend, max_slots: int) -> None:
        self.max_slots = max_slots
        self.waiting: deque[Work] = deque()
        self.put_back = 0  # how often a request has had to give up its place
        self._backend = backend
        self._jobs: list[Job] = []  # oldest first
        self._turns = itertools.count(1)

    @property
    def running(self) -> int:
        return len(self._jobs)

    def running_requests(self) -> list[Work]:
        return [job.request for job in self._jobs]

    def plan(self) -> list[Feed]:
        self.release_finished()
        self._make_room()
        self._admit()
        decoding = [job for job in self._jobs if job.missing == 1]
        pace = self._backend.pace(len(decoding))
        feeds = [Feed(job, job.request.tokens[-1:], self._draft(job, pace)) for job in decoding]
        return feeds if len(decoding) == self.running else feeds + self._prompt_chunks(pace)

    def release_finished(self) -> None:
        for job in [job for job in self._jobs if job.request.finish_reason is not None]:
            self._jobs.remove(job)
            self._backend.close(job.sequence, forget=job.request.error is not None or not job.request.stays_cached)

    def _make_room(self) -> None:
        """If the cache is full, the youngest requests go back to the head of the queue, to resume later."""
        index = 0
        while index < self.running:
            job = self._jobs[index]
            if self._backend.make_room(job.sequence, len(job.request.tokens)):
                index += 1
            else:
                self.waiting.appendleft(self._jobs[-1].request)
                self._backend.close(self._jobs.pop().sequence)
                self.put_back += 1

    def _draft(self, job: Job, pace: Pace) -> list[int]:
        draft = job.request.draft(pace.draft_cost)
        return draft if draft and self._backend.make_room(job.sequence, len(job.request.tokens) + len(draft)) else []

    def _admit(self) -> None:
        full = False
        for request in list(self.waiting):
            if request.finish_reason is None:
                full = full or self.running == self.max_slots
                if full or self._follows_another(request):
                    continue
                if full := not self._start(request):
                    continue
            self.waiting.remove(request)

    def _follows_another(self, request: Work) -> bool:
        """Whether a prompt that is being read has more to share with this request than it has cached yet."""
        if not self._backend.shares_running_prefixes:
            return False
        reading = (job for job in self._jobs if job.missing > 1)
        ahead = (job.request.tokens[: len(job.sequence.cached) + _WORTH_WAITING] for job in reading)
        return any(len(tokens) <= request.next_row + 1 and request.tokens[: len(tokens)] == tokens for tokens in ahead)

    def _start(self, request: Work) -> bool:
        """False if the request has to go on waiting."""
        try:
            sequence = self._backend.open(request.tokens, request.max_length, request.next_row)
        except QwenOnnxError as error:
            request.fail(error)
            return True
        if sequence is None:
            return False
        request.start(len(sequence.cached))
        self._jobs.append(Job(request, sequence))
        return True

    def _prompt_chunks(self, pace: Pace) -> list[Feed]:
        """Prompts take turns, so a short one does not wait for the whole of a long one."""
        feeds, budget = [], pace.prompt_tokens
        pending = sorted((job for job in self._jobs if job.missing > 1), key=lambda job: job.last_turn)
        for job in pending[: pace.prompts]:
            if budget <= 0:
                break
            # One over the budget, rather than leave a prompt's last token a pass of its own.
            count = job.missing if job.missing <= budget + 1 else budget
            start = len(job.sequence.cached)
            count = min([count, *(pause - start for pause in job.sequence.pauses[:1])])
            feeds.append(Feed(job, job.request.tokens[start : start + count], []))
            job.last_turn = next(self._turns)
            budget -= count
        return feeds
