"""Paged attention against torch, and against itself under other schedules."""

import pytest
import torch

from operators import assert_near
from paged import Layer

LENGTHS = [1, 37, 290]
AT_ONCE = [[(sequence, 0, length) for sequence, length in enumerate(LENGTHS)]]
IN_PIECES = [
    [(2, 0, 131), (1, 0, 31)],
    [(1, 31, 32), (2, 131, 254)],
    [(2, 254, 259), (0, 0, 1), (1, 32, 33)],
    [(2, 259, 289)],
    [(1, 33, 37), (2, 289, 290)],
]
TOLERANCES = {"fp32": 2e-6, "fp16": 2e-3, "int8": 0.04}


@pytest.mark.parametrize("cache_type", TOLERANCES)
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 7, "kv_heads": 1, "size": 16},
        {"heads": 2, "kv_heads": 2, "size": 48, "normed": True},
        {"heads": 6, "kv_heads": 2, "size": 32, "window": 21},
        {"heads": 2, "kv_heads": 1, "size": 128, "window": 270, "normed": True},
        {"heads": 4, "kv_heads": 1, "size": 64, "turned": 16, "normed": True},
    ],
    ids=str,
)
def test_any_schedule_gives_the_same_bits_and_agrees_with_torch(instruction_set, shape, cache_type):
    layer = Layer(LENGTHS, cache_type=cache_type, **shape)
    whole = layer.attend(AT_ONCE, instruction_set=instruction_set, threads=1)
    assert_near(whole, layer.in_torch(), TOLERANCES[cache_type])
    assert whole.equal(layer.attend(IN_PIECES, instruction_set=instruction_set, threads=16))


@pytest.mark.parametrize("source", ["bias", "gain"])
def test_the_int8_cache_takes_keys_with_outliers(source):
    layer = Layer([200], heads=2, kv_heads=1, size=64, normed=source == "gain", cache_type="int8")
    slow_pairs = [27, 30, 59, 63]
    if source == "bias":  # as in Qwen2.5, where a few channels are hundreds of times the rest
        layer.qkv[0][:, 2, slow_pairs] += torch.tensor([300.0, -150, 90, 200])
    else:
        for pair in (3, 30):
            layer.gains[0][[pair, pair + 32]] /= 50
            layer.gains[1][[pair, pair + 32]] *= 50
    assert_near(layer.attend([[(0, 0, 200)]]), layer.in_torch(), TOLERANCES["int8"])


@pytest.mark.parametrize("head", [4, 6], ids=["key", "value"])
@pytest.mark.parametrize("value", [7e4, -7e4])
def test_what_overflows_16_bits_becomes_nan(instruction_set, head, value):
    layer = Layer([9], cache_type="fp16")
    layer.qkv[0][0, head, 3] = value
    assert layer.attend([[(0, 0, 9)]], instruction_set=instruction_set).isnan().any(1).all()
