"""Which recipes `auto` tries, and which it keeps. Their cost is the bytes that a step reads, which its time follows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from qwen_export.quantize.harm import WIDTHS, Harms
from qwen_export.recipe import HEAD, Recipe
from qwen_runtime.errors import QwenOnnxError

AS_FAST = 1.05  # a file that reads this many times another's bytes is hardly slower
_MIXES = 3
_AIM, _CLOSE_ENOUGH = 0.9, 0.75  # shares of the budget


class Trial(NamedTuple):
    recipe: Recipe
    widths: dict[str, int]
    mean_bits: float
    loss: float


def widths_of(recipe: Recipe, harms: Harms) -> dict[str, int]:
    assert recipe.bits is not None
    return dict.fromkeys(harms.at_four_bits, recipe.bits) | recipe.widths | {HEAD: recipe.head_bits or WIDTHS[-1]}


def choose(auto: Recipe, harms: Harms, budget: float, measure: Callable[[Recipe], float]) -> Trial:
    """The estimated harms only propose. What is kept rests on `measure`, which exports a recipe and gives its loss."""
    search = _Search(auto, harms, budget, measure)
    search.try_mixes()
    if search.best is None:
        search.run(replace(auto, widths=harms.widths_within(0)))
    search.try_plain_rivals()
    if search.best is None:
        raise QwenOnnxError(
            f"no widths keep the KL within {budget:g}: the best was {min(trial.loss for trial in search.trials):.3g}; "
            "raise --max-kl, or use --precision fp32. Nothing was written"
        )
    return search.best


class _Search:
    def __init__(self, auto: Recipe, harms: Harms, budget: float, measure: Callable[[Recipe], float]) -> None:
        self._auto, self._harms, self._budget, self._measure = auto, harms, budget, measure
        self._calibrated = [replace(auto, precision=f"int{bits}") for bits in WIDTHS[:-1]]
        self._int8 = replace(auto, precision="int8", calibrate=False)
        self.trials: list[Trial] = []
        self.best: Trial | None = None

    def run(self, recipe: Recipe) -> Trial:
        """Each file is made once, whatever its recipe is called."""
        widths = widths_of(recipe, self._harms)
        for trial in self.trials:
            if (trial.widths, trial.recipe.calibrate) == (widths, recipe.calibrate):
                return trial
        self.trials.append(trial := Trial(recipe, widths, self._cost(recipe), self._measure(recipe)))
        if trial.loss <= self._budget and (self.best is None or trial.mean_bits < self.best.mean_bits):
            self.best = trial
        return trial

    def try_mixes(self) -> None:
        """Each aim is corrected by the last measurement. The first is of a plain precision, which is a rival anyway."""
        last = self.run(min(self._calibrated, key=self._distance_from_budget))
        for number in range(1, _MIXES + 1):
            aim = _AIM if self.best else _AIM**number  # lower after each miss
            allowed = self._harms.total(last.widths) * aim * self._budget / max(last.loss, 1e-12)
            mix = replace(self._auto, widths=self._harms.widths_within(allowed))
            if self.best and self._cost(mix) >= self.best.mean_bits:
                return
            last = self.run(mix)
            if _CLOSE_ENOUGH * self._budget <= last.loss <= self._budget:
                return

    def try_plain_rivals(self) -> None:
        """A plain precision within the budget wins if it is faster, or as fast and closer."""
        for plain in (self._int8, *reversed(self._calibrated)):
            if self.best and self._cost(plain) > AS_FAST * self.best.mean_bits:
                continue
            rival = self.run(plain)
            if rival.loss <= self._budget and self.best and _beats(rival, self.best):
                self.best = rival
            if rival.loss > self._budget and plain.calibrate:  # the same method with fewer bits will miss too
                return

    def _cost(self, recipe: Recipe) -> float:
        return self._harms.mean_bits(widths_of(recipe, self._harms))

    def _distance_from_budget(self, recipe: Recipe) -> float:
        return abs(math.log(self._harms.total(widths_of(recipe, self._harms)) + 1e-12) - math.log(self._budget))


def _beats(rival: Trial, best: Trial) -> bool:
    return rival.mean_bits < best.mean_bits or rival.loss < best.loss
