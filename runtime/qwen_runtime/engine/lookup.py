"""Prompt lookup: guess the next tokens by finding the latest ones earlier in the sequence."""

from qwen_runtime.engine.proposer import Proposer
from qwen_runtime.engine.work import Work
from qwen_runtime.runners.base import Floats

_NGRAMS = (4, 2)
_LONGEST_MATCH = 16
_MAX_DRAFT = 15
_LEARNING_RATE = 0.12


class PromptLookup(Proposer):
    def __init__(self) -> None:
        self._drafters: dict[Work, Drafter] = {}

    def propose(self, works: list[Work], cost: float) -> list[list[int]]:
        for work in works:
            if work not in self._drafters:
                self._drafters[work] = Drafter(work.tokens[:-1])
                self.commit(work, 0, None)
        return [self._drafters[work].propose(cost) for work in works]

    def commit(self, work: Work, start: int, hidden: Floats | None) -> None:
        if drafter := self._drafters.get(work):
            for token in work.tokens[len(drafter.tokens) :]:
                drafter.observe(token)

    def close(self, work: Work) -> None:
        self._drafters.pop(work, None)


class Drafter:
    """Scores its guess at every token, drafted or not, so it backs off and recovers at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._after: dict[tuple[int, ...], int] = {}  # n-gram -> the position that last followed it
        self._indexed = 0
        self._source = self._match = 0  # the guess is tokens[source], after `match` tokens that agree
        # The chance that a guess is right, by the bit length of its match: none, 1, 2-3, 4-7, 8-15, 16.
        self._chance = [0.0, 0.0, 0.25, 0.5, 0.75, 0.92]

    def observe(self, token: int) -> None:
        self.tokens.append(token)
        tokens, end = self.tokens, len(self.tokens)
        sources = []
        if self._match:
            hit, level = tokens[self._source] == token, self._match.bit_length()
            rate = _LEARNING_RATE / 2 if self._match == _LONGEST_MATCH else _LEARNING_RATE
            self._chance[level] += rate * (float(hit) - self._chance[level])
            if hit:
                sources.append(self._source + 1)
        for position in range(self._indexed, end):
            for size in _NGRAMS:
                if position >= size:
                    self._after[tuple(tokens[position - size : position])] = position
        self._indexed = end
        endings = [tuple(tokens[-size:]) for size in _NGRAMS]
        sources += [self._after[ending] for ending in endings if ending in self._after]
        self._source = max(sources, key=self._match_before, default=0)
        self._match = self._match_before(self._source)

    def propose(self, cost: float) -> list[int]:
        tokens, chance = self.tokens, float(self._match > 0)
        draft: list[int] = []
        for offset in range(_MAX_DRAFT):
            chance *= self._chance[min(self._match + offset, _LONGEST_MATCH).bit_length()]
            if chance < cost:
                break
            guess = tokens[self._source + offset % (len(tokens) - self._source)]  # a loop runs on into itself
            draft.append(guess)
        return draft

    def _match_before(self, source: int) -> int:
        tokens, most = self.tokens, min(source, _LONGEST_MATCH)
        return next((count for count in range(most) if tokens[source - count - 1] != tokens[-count - 1]), most)
