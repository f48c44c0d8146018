"""How much a native step may hold, from what recent steps have cost on this machine."""

from qwen_runtime.runners.base import Kind, Pace, Span

PREFILL_CHUNK = 256
_LEAST_CHUNK = 4
_PAUSE_STEPS = 5  # the prompts in a step may take as long as this many decode steps
_DRAFT_COSTS = (0.05, 0.7)  # never so dear that drafting stops, and its cost is not measured again
_MEMORY = 0.8


class Rate:
    """Seconds a token, weighted toward the latest steps."""

    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0

    def add(self, seconds: float, tokens: int) -> None:
        self._seconds = self._seconds * _MEMORY + seconds
        self._tokens = self._tokens * _MEMORY + tokens

    def over(self, seconds: float, guess: float) -> float:
        """A token's cost as a share of these seconds."""
        return self._seconds / self._tokens / seconds if self._tokens and seconds else guess


class Pacer:
    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # the seconds of a step that only decodes, by its number of sequences
        self._prompt_token, self._guess = Rate(), Rate()

    def observe_step(self, seconds: float, spans: list[Span]) -> None:
        decoding = sum(span.kind is not Kind.PROMPT for span in spans)
        guesses = sum(len(span.tokens) - 1 for span in spans if span.kind is Kind.GUESSES)
        self.observe(seconds, decoding, guesses, sum(len(span.tokens) for span in spans) - decoding - guesses)

    def observe(self, seconds: float, decoding: int, guesses: int, prompt_tokens: int) -> None:
        if prompt_tokens >= _LEAST_CHUNK:
            self._prompt_token.add(seconds, prompt_tokens + decoding + guesses)
        elif prompt_tokens == guesses == 0:
            self._plain[decoding] = self._plain.get(decoding, seconds) * _MEMORY + seconds * (1 - _MEMORY)
        elif prompt_tokens == 0 and decoding in self._plain:
            self._guess.add(seconds - self._plain[decoding], guesses)

    def pace(self, decoding: int) -> Pace:
        if decoding == 0:
            return Pace(PREFILL_CHUNK, PREFILL_CHUNK, 0)
        nearest = min(self._plain, key=lambda count: abs(count - decoding), default=0)
        step = self._plain.get(nearest, 0)
        tokens = int(_PAUSE_STEPS / self._prompt_token.over(step, guess=0.15))
        tokens = min(max(tokens // _LEAST_CHUNK * _LEAST_CHUNK, _LEAST_CHUNK), PREFILL_CHUNK)
        draft_cost = decoding * self._guess.over(step, guess=0.1)
        return Pace(tokens, tokens, min(max(draft_cost, _DRAFT_COSTS[0]), _DRAFT_COSTS[1]), step)
