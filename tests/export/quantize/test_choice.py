"""auto's search, with a stand-in for exporting and scoring, whose losses the estimate may get badly wrong."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from qwen_export.quantize.choice import choose, widths_of
from qwen_export.quantize.harm import Harms
from qwen_export.recipe import HEAD, Recipe
from qwen_runtime import QwenOnnxError

AUTO = Recipe("auto", calibrate=True)
PLAIN = [*(Recipe(f"int{bits}", calibrate=True) for bits in (4, 5, 6)), Recipe("int8")]
READ = {HEAD: 4, **{f"layer{number}": 2 for number in range(7)}}


def harms_of(values):
    return Harms(dict(zip(READ, values, strict=True)), READ)


def scorer(real, tried):
    def measure(recipe):
        tried.append(recipe)
        return real.total(widths_of(recipe, real)) * (1 if recipe.calibrate else 5)

    return measure


some_harms = st.lists(st.floats(1e-4, 1), min_size=len(READ), max_size=len(READ)).map(harms_of)


@given(some_harms, some_harms, st.floats(0.04, 4))
@example(harms_of([1e-4] * 7 + [1]), harms_of([0.1] * 8), 0.08)
@example(harms_of([0.1] * 8), harms_of([0.1] * 8), 0.3)
def test_no_plain_precision_within_the_budget_is_faster_or_as_fast_and_closer(estimate, real, budget):
    tried = []
    best = choose(AUTO, estimate, budget, scorer(real, tried))
    assert best.loss == scorer(real, [])(best.recipe) <= budget
    assert all(tried.count(recipe) == 1 for recipe in tried)
    for plain in PLAIN:
        bits, loss = real.mean_bits(widths_of(plain, real)), scorer(real, [])(plain)
        assert loss > budget or bits >= best.mean_bits
        assert loss >= best.loss or bits > 1.05 * best.mean_bits


def test_an_estimate_that_blames_the_wrong_matrices_ends_in_a_plain_precision():
    estimate, real = harms_of([1e-4] + [1] * 3 + [1e-4] * 4), harms_of([1e-4] + [1e-4] * 3 + [0.1] * 4)
    assert choose(AUTO, estimate, 0.03, scorer(real, [])).recipe.precision == "int6"


def test_a_mix_is_kept_where_it_saves_bytes():
    harms, tried = harms_of([0.001, 1] + [0.01] * 6), []
    best = choose(AUTO, harms, 0.2, scorer(harms, tried))
    assert best.widths == dict.fromkeys(READ, 4) | {"layer0": 6}
    assert len(tried) <= 3


def test_a_loose_budget_takes_int4_in_one_export():
    harms, tried = harms_of([0.01] * 8), []
    assert choose(AUTO, harms, 0.5, scorer(harms, tried)).recipe == PLAIN[0]
    assert tried == PLAIN[:1]


def test_a_budget_that_nothing_meets_names_the_least_loss():
    harms = harms_of([0.32] * 8)
    with pytest.raises(QwenOnnxError, match=r"the best was 0\.01;"):
        choose(AUTO, harms, 0.001, scorer(harms, []))


def test_a_large_last_step_takes_back_the_small_ones_before_it():
    harms = Harms({"small": 0.2, "large": 1.0}, {"small": 1, "large": 10})
    assert harms.widths_within(0.5) == {"small": 4, "large": 5}
