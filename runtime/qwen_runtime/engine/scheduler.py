"""Decide which works run, and which tokens of their prompts the next step reads."""

import itertools
from collections import deque
from dataclasses import dataclass

from qwen_runtime.cache.base import Claim
from qwen_runtime.cache.cache import Cache
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.runners.base import Pace

_WORTH_WAITING = 16  # tokens that another prompt is about to compute
_MOST_OVERTAKEN = 64  # works that wait for such tokens; looking past more would make a long queue's cost quadratic


@dataclass(eq=False)
class Running:
    work: Work
    claim: Claim
    given: int  # how many tokens it had when it was let in
    last_turn: int = 0  # at reading its prompt
    is_restored: bool = False  # the cache has brought in all that it had of it

    @property
    def missing(self) -> list[int]:
        """Its tokens that are not in the cache."""
        return self.work.tokens[len(self.claim.tokens) :]

    @property
    def is_reading(self) -> bool:
        """A prompt's last token, if it is all that is left, goes with the tokens that are being decoded."""
        return len(self.claim.tokens) < self.given - 1


class Scheduler:
    def __init__(self, cache: Cache, max_slots: int) -> None:
        self.max_slots = max_slots
        self.waiting: deque[Work] = deque()  # any thread may append
        self.running: list[Running] = []  # oldest first
        self.put_back = 0  # how often a work has had to give up its place
        self._cache = cache
        self._turns = itertools.count(1)

    def works(self) -> list[Work]:
        return [*self.waiting, *(each.work for each in self.running)]

    def schedule(self) -> None:
        """After this, each that runs has room for its tokens."""
        self.release_finished()
        self._make_room()
        self._admit()
        for each in self.running:
            if not each.is_restored and self._cache.restore(each.claim):
                each.is_restored = True
                each.work.start(len(each.claim.tokens))

    def decoding(self) -> list[Running]:
        ready = [each for each in self.running if each.is_restored and not each.is_reading]
        return [each for each in ready if each.work.can_read(len(each.claim.tokens), len(each.work.tokens))]

    def prompt_chunks(self, pace: Pace) -> list[tuple[Running, list[int]]]:
        """Prompts take turns, so a short one does not wait for the whole of a long one."""
        chunks: list[tuple[Running, list[int]]] = []
        reading, budget = [each for each in self.running if each.is_restored and each.is_reading], pace.prompt_tokens
        for each in sorted(reading, key=lambda each: each.last_turn):
            if budget <= 0 or len(chunks) == pace.prompts:
                break
            start, end = len(each.claim.tokens), each.given
            if end - start > budget + 1:  # one over the budget, rather than leave the last token a pass of its own
                end = start + budget
            # Text before an image does not wait for the tower, since other requests may be waiting for that text.
            images = each.work.images.starts_after(start) if each.work.images else []
            end = min([end, *each.claim.pauses[:1], *images])
            if each.work.can_read(start, end):
                chunks.append((each, each.work.tokens[start:end]))
                each.last_turn, budget = next(self._turns), budget - (end - start)
        return chunks

    def release_finished(self) -> None:
        for each in [each for each in self.running if each.work.finish_reason]:
            self._cache.close(each.claim, keep=0 if each.work.error else each.work.reusable)
            self.running.remove(each)

    def drop_finished_waiting(self) -> None:
        for work in [work for work in list(self.waiting) if work.finish_reason]:
            self.waiting.remove(work)

    def recover(self) -> None:
        """Put back all that were running. A work that moves is added before it is removed, so none has been lost."""
        for each in reversed(self.running):
            if not each.work.finish_reason:
                each.work.recover()
                if each.work not in self.waiting:
                    self.waiting.appendleft(each.work)
        self._cache.recover()
        self.running = []

    def _make_room(self) -> None:
        """If the cache is full, the youngest go back to the head of the queue, to resume later."""
        index = 0
        while index < len(self.running):
            each, youngest = self.running[index], self.running[-1]
            if self._cache.grow(each.claim, len(each.work.tokens)):
                index += 1
            else:
                self.waiting.appendleft(youngest.work)
                self._cache.close(youngest.claim, keep=len(youngest.work.tokens))
                self.running.pop()
                self.put_back += 1

    def _admit(self) -> None:
        index = 0
        while index < min(len(self.waiting), _MOST_OVERTAKEN):
            work = self.waiting[index]
            if work.finish_reason:
                del self.waiting[index]
            elif len(self.running) == self.max_slots:
                return
            elif self._follows_another(work):
                index += 1
            elif self._start(work):
                del self.waiting[index]
            else:
                return

    def _follows_another(self, work: Work) -> bool:
        """Whether a prompt that is being read is about to offer more of this one's."""
        if not self._cache.pool.shares_running_prefixes:
            return False
        for each in self.running:
            if each.is_reading and each.work.salt == work.salt:
                soon = min([len(each.claim.tokens) + _WORTH_WAITING, each.given, *each.claim.pauses[:1]])
                if soon <= work.next_row + 1 and work.keys(work.tokens[:soon]) == each.work.keys(
                    each.work.tokens[:soon]
                ):
                    return True
        return False

    def _start(self, work: Work) -> bool:
        """False if it has to go on waiting."""
        try:
            claim = self._cache.open(work.keys(work.tokens), work.max_length, work.next_row, work.marks, work.salt)
        except QwenOnnxError as error:
            work.fail(error)
            return True
        if claim is not None:
            self.running.append(Running(work, claim, len(work.tokens)))
        return claim is not None
