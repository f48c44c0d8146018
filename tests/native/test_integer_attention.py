"""Attention in 16-bit integers, on what would overflow its sums or coarsen its steps."""

import pytest
import torch

from operators import assert_near
from paged import Layer

LENGTH, SIZE = 300, 64
WHOLE = [[(0, 0, LENGTH)]]
QUERIES, KEY, VALUE = slice(0, 2), 2, 3
SLOW, FAST = [27, 30, 59, 63], [1, 5, 33, 40]  # as RoPE turns them
TOLERANCE = 2e-3


def make_layer(size=SIZE, cache_type="fp16", **shape):
    return Layer([LENGTH], heads=2, kv_heads=1, size=size, cache_type=cache_type, **shape)


def error_of(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("query_bias", [0, 30])
@pytest.mark.parametrize("channels", [SLOW, FAST], ids=["slow", "fast"])
def test_key_biases_of_100x_cost_no_more_than_rounding_to_halves(instruction_set, channels, query_bias):
    """As in Qwen2.5, whose queries have biases on the same channels."""
    layer = make_layer()
    layer.qkv[0][:, KEY, channels] += torch.tensor([300.0, -150, 100, 200])
    layer.qkv[0][:, QUERIES, channels] += query_bias
    expected = layer.in_torch()
    in_halves = layer.in_torch(rounded=lambda cached: cached.half())
    assert error_of(layer.attend(WHOLE, instruction_set=instruction_set), expected) < error_of(in_halves, expected)


@pytest.mark.parametrize(("query_gain", "key_gain"), [(0.01, 100), (100, 0.01), (0, 1e4)])
def test_gains_of_100x_cost_nothing(instruction_set, query_gain, key_gain):
    """As in Qwen3, whose norms have them."""
    layer = make_layer(normed=True)
    layer.gains[0][[3, 30, 35, 62]] *= query_gain
    layer.gains[1][[3, 30, 35, 62]] *= key_gain
    assert_near(layer.attend(WHOLE, instruction_set=instruction_set), layer.in_torch(), TOLERANCE)


def test_key_channels_of_100x_that_queries_undo_cost_little(instruction_set):
    """With no norm, nothing says which they are. This is where integers do worse than halves."""
    layer = make_layer()
    layer.qkv[0][:, KEY, [3, 30, 35, 62]] *= 100
    layer.qkv[0][:, QUERIES, [3, 30, 35, 62]] /= 100
    assert error_of(layer.attend(WHOLE, instruction_set=instruction_set), layer.in_torch()) < 3e-3


@pytest.mark.parametrize("sizes", [(1e-3, 1e-3), (1e4, 1e4), (1e-3, 1), (1e3, 1)], ids=str)
def test_values_may_be_of_any_size(instruction_set, sizes):
    layer = make_layer()
    layer.qkv[0][:1, VALUE] *= sizes[0]
    layer.qkv[0][1:, VALUE] *= sizes[1]
    assert_near(layer.attend(WHOLE, instruction_set=instruction_set), layer.in_torch(), TOLERANCE)


@pytest.mark.parametrize("cache_type", ["fp16", "int8"])
@pytest.mark.parametrize("size", [16, 512])
def test_the_largest_sums_do_not_wrap_around(instruction_set, size, cache_type):
    """Each query is its own key, which wins by far. Then all keys tie, and all values pull one way."""
    layer = Layer([800], heads=2, kv_heads=1, size=size, cache_type=cache_type)
    layer.qkv[0][:, :VALUE] = 8 * torch.randn(800, 1, size).sign()
    layer.qkv[0][40:, QUERIES] = 0
    layer.qkv[0][40:, VALUE] = 1.9997
    actual = layer.attend([[(0, 0, 800)]], instruction_set=instruction_set)
    assert_near(actual, layer.in_torch(), TOLERANCE if cache_type == "fp16" else 0.04)


def test_scores_too_large_for_a_float_to_tell_apart_by_one_still_have_a_winner(instruction_set):
    layer = make_layer()
    layer.qkv[0][:, :VALUE] = 4e4 * torch.randn(LENGTH, 1, SIZE).sign()
    assert_near(layer.attend(WHOLE, instruction_set=instruction_set), layer.in_torch(), TOLERANCE)


@pytest.mark.parametrize("cache_type", ["fp16", "int8"])
@pytest.mark.parametrize("spoiled", [float("nan"), float("inf")])
def test_what_is_not_finite_reaches_the_rows_that_see_it_and_no_others(instruction_set, cache_type, spoiled):
    for head, seeing in [(0, range(70, 71)), (KEY, range(70, 170)), (VALUE, range(70, 170))]:
        layer = make_layer(16, cache_type, window=100)
        layer.qkv[0][70, head, 5] = spoiled
        finite = layer.attend(WHOLE, instruction_set=instruction_set).isfinite().all(1)
        assert (~finite).nonzero().flatten().tolist() == list(seeing)
