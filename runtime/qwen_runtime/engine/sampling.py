"""Logits to a token, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

The vocabulary is never sorted, and not even read if the kernels' shortlist settles the matter.
A forward pass empties the processor's caches, so each different numpy routine costs about 10 microseconds however
little it does. Hence few of them, and array methods over the functions that wrap them.
"""

import copy
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter, neg

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.options import Options
from qwen_runtime.runners.base import Floats, Shortlist

Ids = NDArray[np.intp]
Scored = tuple[int, float]  # a token and its logit
Alternatives = tuple[Scored, ...]  # the likeliest tokens and their logprobs, best first
_GROUP = 512
_LEAST_TEMPERATURE = 1e-6  # below this, sampling is greedy and dividing overflows
_MOST_TEMPERATURE = 1e30  # all tokens are as likely by then; much more, and a masked logit becomes NaN


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def likeliest(logprobs: Floats, count: int) -> Alternatives:
    best = top_ids(logprobs, min(count, len(logprobs))).tolist() if count else []
    return tuple(sorted(((token, float(logprobs[token])) for token in best), key=lambda pair: -pair[1])[:count])


class Sampler:
    """One request's penalties and random generator."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self.draws = 0  # of random numbers
        self._options, self._is_greedy = options, options.temperature < _LEAST_TEMPERATURE
        self._random = np.random.default_rng(options.seed)
        bias = options.logit_bias
        self._bias = (np.array(list(bias)), np.array(list(bias.values()), np.float32)) if bias else None
        # Each token that has occurred, and how often in the answer, which is what OpenAI's penalties count.
        self._seen = array("q", set(prompt))
        self._times = array("f", bytes(4 * len(self._seen)))
        self._places = {token: place for place, token in enumerate(self._seen)}

    def sample(self, logits: Floats) -> int:
        """May overwrite the logits."""
        if self._bias is not None:
            logits[self._bias[0]] += self._bias[1]
        self.penalize(logits)
        return int(logits.argmax()) if self._is_greedy else self._draw(logits)

    def sample_shortlist(self, shortlist: Shortlist, vocabulary: int) -> int | None:
        """None if it takes the whole row to tell."""
        if self._bias is not None:
            return None
        if not (best := self._best_of(shortlist, 1 if self._is_greedy else self._options.top_k, vocabulary)):
            return None
        return best[0][0] if self._is_greedy else self._draw_among(best)

    def copy(self) -> "Sampler":
        twin = copy.copy(self)
        twin._seen, twin._times, twin._places = self._seen[:], self._times[:], self._places.copy()
        twin._random = self._random if self._is_greedy else copy.deepcopy(self._random)
        return twin

    def guess(self, shortlist: Shortlist, vocabulary: int) -> int:
        """For a copy. With the random number that the true token will get, a good drafter's agrees with that."""
        shortlist = shortlist._replace(bound=-math.inf)
        best = [] if self._is_greedy else self._best_of(shortlist, self._options.top_k, vocabulary)
        likeliest = best or self._best_of(shortlist, 1, vocabulary) or [(shortlist.ids[0], 0)]
        self.count(token := self._draw_among(best) if best else likeliest[0][0])
        return token

    def skip_to(self, draws: int) -> None:
        while self.draws < draws:
            self._uniform()

    def count(self, token: int) -> None:
        """For the penalties."""
        if token not in self._places:
            self._places[token] = len(self._seen)
            self._seen.append(token)
            self._times.append(0)
        self._times[self._places[token]] += 1

    def penalize(self, logits: Floats) -> None:
        options = self._options
        penalty, presence, frequency = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        if penalty == 1 and not presence and not frequency:
            return
        ids, times = np.array(self._seen), np.array(self._times)
        if not (sampled := ids < len(logits)).all():
            ids, times = ids[sampled], times[sampled]
        scores = logits[ids]
        if penalty != 1:
            # Negative scores are multiplied and positive ones divided: the lower of the two, if the penalty is over 1.
            scores = (np.minimum if penalty > 1 else np.maximum)(scores * penalty, scores / penalty)
        if presence or frequency:
            scores -= presence * np.sign(times) + frequency * times
        logits[ids] = scores

    def weigh(self, logits: Floats) -> tuple[Ids | None, Floats]:
        """The ids that top-k leaves (None for all) and their odds against the likeliest."""
        ids = top_ids(logits, self._options.top_k) if 0 < self._options.top_k < len(logits) else None
        weights = logits if ids is None else logits[ids]
        weights -= weights.item(weights.argmax())
        weights *= 1 / min(self._options.temperature, _MOST_TEMPERATURE)
        return ids, np.exp(weights, out=weights)

    def survives(self, weights: Floats, total: float, index: int) -> bool:
        """Whether min-p and top-p keep this entry: the likelier ones must not fill the nucleus."""
        weight, top_p = weights.item(index), self._options.top_p
        if weight < self._options.min_p:
            return False
        return top_p == 1 or float(_above(weights, weight).sum()) < top_p * total

    def _uniform(self) -> float:
        self.draws += 1
        return self._random.random()

    def _best_of(self, shortlist: Shortlist, count: int, vocabulary: int) -> list[Scored]:
        """The best `count` after penalties, and any that tie with the last. Empty if others may be as good."""
        options = self._options
        penalty, presence, frequency = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        if count <= 0 or penalty < 1 or presence < 0 or frequency < 0:  # these can lift a token from outside
            return []
        scored: list[Scored] = []
        untouched, last = 0, math.inf
        for token, score in zip(shortlist.ids, shortlist.logits, strict=True):
            if untouched >= count and score < last:  # penalties only lower, so no later one can count
                break
            if token >= vocabulary:
                continue
            if (penalty > 1 or presence or frequency) and token in self._places:
                times = self._times[self._places[token]]
                score = min(score * penalty, score / penalty) - (presence + frequency * times if times else 0)
            else:
                untouched, last = untouched + 1, score
            scored.append((token, score))
        if untouched < len(scored):
            scored.sort(key=itemgetter(1), reverse=True)
        if len(scored) < count or not scored[count - 1][1] > shortlist.bound:
            return []
        while count < len(scored) and scored[count][1] == scored[count - 1][1]:
            count += 1
        return scored[:count]

    def _draw_among(self, best: list[Scored]) -> int:
        """What _draw does, for a few tokens that are in order."""
        options, highest = self._options, best[0][1]
        weights = [math.exp((score - highest) / options.temperature) for _, score in best]
        running = list(accumulate(weights))
        last_in_nucleus = bisect_left(running, options.top_p * running[-1])
        kept = bisect_right(weights, -max(weights[last_in_nucleus], options.min_p), key=neg)
        return best[bisect_right(running, self._uniform() * running[kept - 1])][0]

    def _draw(self, logits: Floats) -> int:
        ids, weights = self.weigh(logits)
        total = float(weights.sum())
        # Rejection sampling. Whatever is no likelier than a rejected entry is out too, so few rounds are needed.
        while not self.survives(weights, total, index := self._pick(weights)):
            weights = _above(weights, weights.item(index))
        return index if ids is None else int(ids[index])

    def _pick(self, weights: Floats) -> int:
        """An index with probability in proportion to its weight: first a group, then a member."""
        if len(weights) <= _GROUP:
            running = list(accumulate(weights.tolist()))
            return bisect_right(running, self._uniform() * running[-1])
        start = _GROUP * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
        return start + self._pick(weights[start : start + _GROUP])


def _above(weights: Floats, least: float) -> Floats:
    """The others become 0. A product is quicker than np.where, which branches on each."""
    return weights * (weights > least)


def top_ids(logits: Floats, k: int) -> Ids:
    """The ids of the k highest logits, and of any that tie with the last, in id order."""
    columns = max(2048, 4 * k)
    pool = logits
    if len(logits) >= 2 * columns:
        # The k-th highest column maximum is a floor for the k-th highest logit, found in one fast pass.
        pool = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    ids = (logits >= _kth_highest(pool, k)).nonzero()[0]
    scores = logits[ids]
    return ids[(scores >= _kth_highest(scores, k)).nonzero()[0]]


def _kth_highest(values: Floats, k: int) -> float:
    values = values.copy()
    values.partition(-k)
    return values.item(-k)
