"""The sampler against transformers' logits processors."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qwen_runtime import InputError
from qwen_runtime.engine.sampling import Sampler, top_ids
from qwen_runtime.options import Options
from qwen_runtime.runners.base import Shortlist

PROMPT = [3, 5, 5, 11]


def random_logits(size, seed):
    return np.random.default_rng(seed).normal(0, 2, size).astype(np.float32)


def their_distribution(logits, options):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(options.temperature)),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ]
    scores = torch.tensor(logits[None], dtype=torch.float64)
    return transformers.LogitsProcessorList(steps)(torch.tensor([PROMPT]), scores).softmax(-1)[0].numpy()


@given(
    seed=st.integers(0, 999),
    options=st.builds(
        Options,
        temperature=st.floats(0.3, 2),
        top_k=st.integers(0, 70),
        top_p=st.just(1.0) | st.floats(0.05, 0.99),
        min_p=st.floats(0, 0.9),
        repetition_penalty=st.floats(0.5, 2),
    ),
)
def test_the_distribution_is_that_of_transformers(seed, options):
    logits, sampler = random_logits(60, seed), Sampler(options, PROMPT)
    expected = their_distribution(logits, options)
    sampler.penalize(logits)
    ids, weights = sampler.weigh(logits)
    ours = np.zeros(len(expected))
    kept = [sampler.survives(weights, weights.sum(), index) for index in range(len(weights))]
    ours[slice(None) if ids is None else ids] = weights * kept
    np.testing.assert_allclose(ours / ours.sum(), expected, atol=1e-5)


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.6}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.8, "min_p": 0.2}])
def test_draws_follow_that_distribution(filters):
    logits, draws, options = random_logits(1500, 1), 6000, Options(temperature=0.7, seed=0, **filters)
    expected, sampler = their_distribution(logits, options) * draws, Sampler(options, PROMPT)
    counts = np.bincount([sampler.sample(logits.copy()) for _ in range(draws)], minlength=len(logits))
    assert not counts[expected == 0].any()
    common = expected > 10
    assert (abs(counts - expected)[common] < 4 * np.sqrt(expected[common])).all()


def shortlist_of(logits, length):
    ids = np.argsort(-logits)[:length]
    return Shortlist(ids.tolist(), logits[ids].tolist(), logits[ids[-1]])


@pytest.mark.parametrize("filters", [{"top_p": 0.6}, {"min_p": 0.3}, {"repetition_penalty": 1.5}])
def test_draws_from_a_shortlist_follow_it_too_and_read_no_other_logit(filters):
    logits, draws, counts = -np.sort(random_logits(1500, 1)), 3000, np.zeros(1500)
    for seed in range(draws):
        options = Options(temperature=0.7, top_k=12, seed=seed, **filters)
        counts[Sampler(options, PROMPT).sample_shortlist(shortlist_of(logits, 30), len(logits))] += 1
    expected = their_distribution(logits, options) * draws
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@given(
    seed=st.integers(0, 999),
    options=st.builds(
        Options,
        repetition_penalty=st.sampled_from([0.5, 1, 1.3]),
        presence_penalty=st.sampled_from([-2, 0, 1]),
        frequency_penalty=st.sampled_from([-0.5, 0, 0.5]),
    ),
)
def test_a_shortlist_never_changes_a_greedy_choice(seed, options):
    logits, sampler = random_logits(60, seed), Sampler(options, PROMPT)
    for _ in range(30):  # the last ten ids are past the tokenizer
        token = sampler.sample(logits[:50].copy())
        assert sampler.sample_shortlist(shortlist_of(logits, 6), 50) in (token, None)
        sampler.count(token)


@pytest.mark.parametrize("k", [1, 20, 700, 151000])
def test_top_k_of_a_full_vocabulary(k):
    logits = np.random.default_rng(k).permutation(151669).astype(np.float32)
    assert top_ids(logits, k).tolist() == sorted(np.argsort(logits)[-k:])


def test_the_repetition_penalty_applies_under_greedy_decoding():
    sampler = Sampler(Options(repetition_penalty=2.0), [0])
    for expected in (1, 2, 0):
        assert sampler.sample(np.array([3, 2, 1.9, -1], np.float32)) == expected
        sampler.count(expected)


@pytest.mark.parametrize(
    "given_options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": -2},
        {"top_k": 1.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"repetition_penalty": 1e-40},
        {"logit_bias": {1: 10**400}},
        {"logit_bias": {10**5000: 1}},
        {"stop_token_ids": [1.5]},
        {"seed": -1},
        {"max_new_tokens": 0},
        {"stop": [""]},
        {"think": "no"},
        {"tempreature": 1},
    ],
)
def test_values_out_of_range_are_refused(given_options):
    with pytest.raises(InputError, match=next(iter(given_options))):
        Options.resolve({}, given_options)


WHOLE = ["max_new_tokens", "min_tokens", "top_k", "seed", "thinking_budget", "logprobs"]
REAL = ["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"]


@pytest.mark.parametrize("name", WHOLE + REAL)
def test_an_extreme_number_is_refused_or_samples_soundly(name):
    for value in (np.nan, np.inf, -np.inf, 10**400, -(10**5000)):
        with pytest.raises(InputError, match=name):
            Options.resolve({}, {name: value})
    for value, temperature in itertools.product((5e-324, 1e-40, 1e-20, 1, 2**64, 1e39, 1e308), (0, 1e-6, 1)):
        logits = 10 * random_logits(1500, 0)
        logits[::2] = -np.inf
        with suppress(InputError), np.errstate(over="raise", invalid="raise"):
            assert Sampler(Options.resolve({}, {"temperature": temperature, name: value}), PROMPT).sample(logits) % 2


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_float_is_an_integer(name):
    assert repr(getattr(Options.resolve({}, {name: 3.0}), name)) == "3"


def test_the_callers_options_win_over_the_checkpoints():
    assert Options.resolve({"temperature": 0.6, "top_k": 20}, {"top_k": 5, "temperature": None}) == Options(
        temperature=0.6, top_k=5
    )
    assert Options.resolve({"temperature": 0.0}, {"top_p": 0.9}).temperature == 1
    assert Options.resolve({"temperature": 0.0}, {"top_p": 1, "top_k": 0}).temperature == 0
