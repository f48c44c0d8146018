"""Logits to a token, in transformers' order: penalties, temperature, top-k, top-p, min-p. Nothing is sorted."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.options import Options

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_GROUP = 512
_LEAST_TEMPERATURE = 1e-6  # below this, sampling is greedy and dividing overflows


def check_finite(logits: Floats) -> None:
    if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
        raise QwenOnnxError(
            "the model gave non-finite logits (NaN or infinity): its weights are damaged, "
            "or it overflows fp16 and needs an export in bf16 or fp32"
        )


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Sampler:
    """One request's penalties and random generator."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(options.seed)
        self._seen = set(prompt)
        self._seen_ids = np.fromiter(self._seen, np.intp)
        self._counts = Counter[int]()  # of generated tokens alone, as in OpenAI's penalties

    def sample(self, logits: Floats) -> int:
        """Choose the next token and count it for the penalties. Overwrites the logits."""
        self.penalize(logits)
        token = int(logits.argmax()) if self._options.temperature < _LEAST_TEMPERATURE else self._draw(logits)
        self._counts[token] += 1
        if token not in self._seen:
            self._seen.add(token)
            self._seen_ids = np.append(self._seen_ids, token)
        return token

    def penalize(self, logits: Floats) -> None:
        if (penalty := self._options.repetition_penalty) != 1:
            ids = self._seen_ids[self._seen_ids < len(logits)]
            scores = logits[ids]
            logits[ids] = np.where(scores < 0, scores * penalty, scores / penalty)
        presence, frequency = self._options.presence_penalty, self._options.frequency_penalty
        if (presence or frequency) and self._counts:
            logits[list(self._counts)] -= presence + frequency * np.fromiter(self._counts.values(), np.float32)

    def weigh(self, logits: Floats) -> tuple[Ids | None, Floats]:
        """The ids that top-k leaves (None for all) and their odds against the likeliest."""
        ids = top_ids(logits, self._options.top_k) if 0 < self._options.top_k < len(logits) else None
        weights = logits if ids is None else logits[ids]
        weights -= weights.max()
        weights *= 1 / self._options.temperature
        return ids, np.exp(weights, out=weights)

    def survives(self, weights: Floats, total: float, index: int) -> bool:
        """Whether min-p and top-p keep this entry: the likelier ones must not fill the nucleus."""
        weight, top_p = weights[index], self._options.top_p
        if weight < self._options.min_p:
            return False
        return top_p == 1 or float((weights * (weights > weight)).sum()) < top_p * total

    def _draw(self, logits: Floats) -> int:
        ids, weights = self.weigh(logits)
        total = float(weights.sum())
        # Rejection sampling. Whatever is no likelier than a rejected entry is out too, so few rounds are needed.
        while not self.survives(weights, total, index := self._pick(weights)):
            weights *= weights > weights[index]
        return index if ids is None else int(ids[index])

    def _pick(self, weights: Floats) -> int:
        """An index with probability in proportion to its weight: first a group, then a member."""
        if len(weights) <= _GROUP:
            running = np.cumsum(weights, dtype=np.float64)
            return int(running.searchsorted(self._random.random() * running[-1], side="right"))
        start = _GROUP * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
        return start + self._pick(weights[start : start + _GROUP])


def top_ids(logits: Floats, k: int) -> Ids:
    """The ids of the k highest logits, and of any that tie with the last, in id order."""
    columns = max(2048, 4 * k)
    pool = logits
    if len(logits) >= 2 * columns:
        # The k-th highest column maximum is a floor for the k-th highest logit, found in one fast pass.
        pool = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(pool, -k)[-k])
    scores = logits[ids]
    return ids.compress(scores >= np.partition(scores, -k)[-k])
