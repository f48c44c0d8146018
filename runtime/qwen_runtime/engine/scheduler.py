"""Decide which requests run, and what the next step feeds. Touches no tensors."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from qwen_runtime.backend.base import Backend, Pace, Sequence, Span
from qwen_runtime.engine.request import Request
from qwen_runtime.errors import QwenOnnxError


@dataclass(eq=False)
class Job:
    """A request that is running."""

    request: Request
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
        sequence = self.job.sequence
        rows = 1 + len(self.draft) if len(self.tokens) == self.job.missing else 0
        return Span(sequence, len(sequence.cached), self.tokens + self.draft, rows)


class Scheduler:
    def __init__(self, backend: Backend, max_slots: int) -> None:
        self.max_slots = max_slots
        self.waiting: deque[Request] = deque()
        self._backend = backend
        self._jobs: list[Job] = []  # oldest first
        self._turns = itertools.count(1)

    @property
    def running(self) -> int:
        return len(self._jobs)

    def plan(self) -> list[Feed]:
        self.release_finished()
        self._admit()
        decoding = [job for job in self._jobs if job.missing == 1]
        pace = self._backend.pace(len(decoding))
        feeds = [Feed(job, job.request.tokens[-1:], job.request.draft(pace.draft_cost)) for job in decoding]
        return feeds + self._prompt_chunks(pace)

    def release_finished(self) -> None:
        for job in [job for job in self._jobs if job.request.finish_reason is not None]:
            self._jobs.remove(job)
            self._backend.close(job.sequence, forget=job.request.error is not None)

    def _admit(self) -> None:
        full = False
        for request in list(self.waiting):
            if request.finish_reason is None:
                full = full or not self._start(request)
                if full:
                    continue
            self.waiting.remove(request)

    def _start(self, request: Request) -> bool:
        """False if the request has to go on waiting."""
        if self.running == self.max_slots:
            return False
        try:
            sequence = self._backend.open(request.tokens, request.max_length)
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
            feeds.append(Feed(job, job.request.tokens[start : start + count], []))
            job.last_turn = next(self._turns)
            budget -= count
        return feeds
