"""Prompt lookup: guess the next tokens by finding the latest ones earlier in the sequence."""

_NGRAMS = (4, 2)
_LONGEST_MATCH = 16
_MAX_DRAFT = 15
_LEARNING_RATE = 0.12


class Drafter:
    """Scores its guess at every token, drafted or not, so it backs off and recovers at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the request's own list, which grows
        self._after: dict[tuple[int, ...], int] = {}  # n-gram -> the position that last followed it
        self._indexed = 0
        self._source = self._match = 0  # the guess is tokens[source], after `match` tokens that agree
        # The chance that a guess is right, by the bit length of its match: none, 1, 2-3, 4-7, 8-15, 16.
        self._chance = [0.0, 0.0, 0.25, 0.5, 0.75, 0.92]

    def observe(self) -> None:
        """Call after each new token."""
        tokens, end = self._tokens, len(self._tokens)
        sources = []
        if self._match:
            hit, level = tokens[self._source] == tokens[-1], self._match.bit_length()
            self._chance[level] += _LEARNING_RATE * (hit - self._chance[level]) / (1 + (self._match == _LONGEST_MATCH))
            sources += [self._source + 1] * hit
        for position in range(self._indexed, end):
            for size in _NGRAMS:
                if position >= size:
                    self._after[tuple(tokens[position - size : position])] = position
        self._indexed = end
        sources += [found for size in _NGRAMS if (found := self._after.get(tuple(tokens[-size:])))]
        self._source = max(sources, key=self._match_before, default=0)
        self._match = self._match_before(self._source)

    def propose(self, limit: int, cost: float) -> list[int]:
        """Guesses for as long as the chance that all are right is above the cost of checking one more."""
        tokens, chance = self._tokens, float(self._match > 0)
        draft: list[int] = []
        for offset in range(min(limit, _MAX_DRAFT)):
            chance *= self._chance[min(self._match + offset, _LONGEST_MATCH).bit_length()]
            if chance < cost:
                break
            draft.append(tokens[self._source + offset % (len(tokens) - self._source)])  # a loop runs on into itself
        return draft

    def _match_before(self, source: int) -> int:
        tokens, most = self._tokens, min(source, _LONGEST_MATCH)
        return next((count for count in range(most) if tokens[source - count - 1] != tokens[-count - 1]), most)
