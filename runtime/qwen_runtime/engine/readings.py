"""Work that reads given tokens and generates none."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from qwen_runtime.engine.sampling import Alternatives, likeliest, log_softmax
from qwen_runtime.engine.work import Work
from qwen_runtime.runners.base import Floats, Row, check_finite


class Reading(Work):
    """Wants the output at every position from `first` on."""

    def __init__(self, tokens: list[int], first: int, marks: Sequence[int] = ()) -> None:
        super().__init__(tokens, len(tokens), marks)
        self._first = self._next_row = first
        if first == len(tokens):
            self.finish_reason = "stop"

    @property
    def next_row(self) -> int:
        return self._next_row

    def take(self, rows: list[Row], draft: list[int]) -> int:
        for row in rows:
            check_finite(logits := row.logits())
            self._read(logits, self._next_row - self._first)
            self._next_row += 1
        if self._next_row == len(self.tokens):
            self.finish_reason = self.finish_reason or "stop"
        return 0

    def recover(self) -> None:
        self._next_row = self._first

    @abstractmethod
    def _read(self, row: Floats, index: int) -> None:
        """The rows come in order, but may start again from the first."""


class AllLogits(Reading):
    def __init__(self, tokens: list[int], width: int, first: int = 0) -> None:
        super().__init__(tokens, first)
        self.logits, self.reusable = np.empty((len(tokens) - first, width), np.float32), 0

    def _read(self, row: Floats, index: int) -> None:
        self.logits[index] = row


class Scoring(Reading):
    """The logprob of each token after the first `given`. It keeps no logits, so a long text costs no more memory."""

    def __init__(self, tokens: list[int], given: int, sampled_ids: int, alternatives: int = 0) -> None:
        super().__init__(tokens[:-1], given - 1, marks=[given - 2])  # stock kernels resume with two tokens at least
        self.whole, self._sampled_ids, self._count = tokens, sampled_ids, alternatives
        self.logprobs: list[float] = []
        self.alternatives: list[Alternatives] = []

    def _read(self, row: Floats, index: int) -> None:
        token = self.whole[self.next_row + 1]
        logprobs = log_softmax(row[: self._sampled_ids] if token < self._sampled_ids else row)
        self.logprobs[index:] = [float(logprobs[token])]
        self.alternatives[index:] = [likeliest(logprobs, self._count)]


class Embedding(Reading):
    def __init__(self, tokens: list[int], pooling: str, dimensions: int) -> None:
        super().__init__(tokens, 0 if pooling == "mean" else len(tokens) - 1)
        self._sum = np.zeros(dimensions)

    @property
    def vector(self) -> Floats:
        return (self._sum / (np.linalg.norm(self._sum) or 1)).astype(np.float32)

    def _read(self, row: Floats, index: int) -> None:
        self._sum = (self._sum if index else np.zeros_like(self._sum)) + row[: len(self._sum)]


class Relevance(Reading):
    def __init__(self, tokens: list[int], activation: str = "sigmoid") -> None:
        super().__init__(tokens, len(tokens) - 1)
        self.score, self._activation = math.nan, activation

    def _read(self, row: Floats, index: int) -> None:
        logit = float(row[0])
        self.score = logit if self._activation == "none" else math.exp(-np.logaddexp(0, -logit))  # cannot overflow
