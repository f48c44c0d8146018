"""How many tokens a drafter should guess, from how often it has been right and what its steps have cost."""

from dataclasses import dataclass

from qwen_runtime.runners.pacing import Rate

LONGEST_DRAFT = 8
_MEMORY = 48  # guesses
_HORIZON = 256  # tokens, within which reading a prompt has to pay
_TRIALS = 0.012  # the share of the time that goes to trying a drafter that does not pay
_MOST_CREDIT = 20  # steps
_MARGIN = 1.03  # a smaller gain is within what the measurements get wrong


@dataclass
class Odds:
    """That a guess is right, if those before it were."""

    chance: float = 0.6
    weight: int = 2

    def observe(self, is_right: bool) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.chance += (is_right - self.chance) / self.weight

    def for_a_new_request(self) -> "Odds":
        return Odds(self.chance, min(self.weight, _MEMORY // 3))


class Planner:
    """Costs are counted in steps of the model that is drafted for."""

    def __init__(self) -> None:
        self.steps, self.tokens_read = Rate(), Rate()  # the drafter's
        self.step_seconds = 0.0
        self._credit = 0.0

    def begin_round(self, step_seconds: float) -> None:
        self.step_seconds, self._credit = step_seconds, min(self._credit + _TRIALS, _MOST_CREDIT)

    def length(self, chance: float, check_cost: float, unread: int, to_come: int) -> int:
        """The one that gives the most tokens for the time. The drafter has `unread` tokens to catch up on."""
        cost = check_cost + self._step_cost
        speedups = [sum(chance**n for n in range(count + 1)) / (1 + count * cost) for count in range(LONGEST_DRAFT + 1)]
        best = max(speedups[: max(1, to_come)])
        pays = best > _MARGIN and self._reading_cost(unread) < min(to_come, _HORIZON) * (1 - 1 / best)
        return speedups.index(best) if pays else 0

    def affords_trial(self, unread: int) -> bool:
        """One guess that is only compared with the next token, so that a drafter can come back into use."""
        if (cost := self._step_cost + self._reading_cost(unread)) > self._credit:
            return False
        self._credit -= cost
        return True

    @property
    def _step_cost(self) -> float:
        return self.steps.over(self.step_seconds, guess=0.15)

    def _reading_cost(self, tokens: int) -> float:
        return tokens * self.tokens_read.over(self.step_seconds, guess=self._step_cost / 10)
