"""Whatever would send an operator outside its memory is an error."""

import numpy as np
import pytest
import torch

from operators import WeightFile, random_matrix, run
from paged import Layer

QKV, COS, SIN, SPANS, TABLE, POOL = range(6)
HUGE = 2**31 - 1


def spans(*row):
    return lambda _: np.array([row], np.int32)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rows": 33}, "outside the data file"),
        ({"rows": 0}, "out of range"),
        ({"rows": 2**62}, "out of range"),
        ({"columns": 64}, "outside the data file"),
        ({"columns": 16}, "input 1 has the wrong shape: 2 x 32, not 2 x 16"),
        ({"bits": 3}, "or 5 or 6 with no zero points, not 3"),
        ({"used_bits": 5}, "5 or 6 of 8"),
        ({"order": 0}, "input that is not there"),
        ({"order": 790}, "outside the data file"),
        ({"block": 0}, "power of two"),
        ({"block": 64}, "power of two"),
        ({"codes": -1}, "outside the data file"),
        ({"scales": 2**63 - 1}, "outside the data file"),
        ({"zeros": 790}, "outside the data file"),
        ({"bias": 700}, "outside the data file"),
    ],
    ids=str,
)
def test_a_matrix(change, words):
    file = WeightFile()
    attributes = file.add_matrix(random_matrix(32, 2, 16, 4)) | {"bias": -1} | change
    with pytest.raises(Exception, match=words):
        run("Product", file, [torch.ones(2, 32)], attributes)


@pytest.mark.parametrize("token", [-1, 9, 2**40])
def test_a_token(token):
    file = WeightFile()
    with pytest.raises(Exception, match=f"token id {token} is outside the vocabulary of 9"):
        run("Embed", file, [torch.tensor([0] * 40 + [token])], file.add_matrix(random_matrix(9, 1, 16, 8)))


@pytest.mark.parametrize(
    ("index", "change", "words"),
    [
        (QKV, lambda qkv: qkv[1:], "wrong shape"),
        (QKV, lambda qkv: qkv[:, 1:], "wrong shape"),
        (QKV, lambda qkv: qkv[None], "dimensions"),
        (COS, lambda cos: cos[1:], "wrong shape"),
        (SIN, lambda sin: sin[:, 1:], "wrong shape"),
        (SPANS, spans(0, 40, 0), "four columns"),
        (SPANS, spans(-1, 40, 0, 0), "out of range"),
        (SPANS, spans(HUGE, 40, 0, 0), "out of range"),
        (SPANS, spans(0, -40, 0, 0), "out of range"),
        (SPANS, spans(0, 40, 41, 0), "more rows"),
        (SPANS, spans(25, 40, 0, 0), "past the page table"),
        (SPANS, spans(0, 40, 0, 1), "past the page table"),
        (SPANS, spans(0, 40, 0, -1), "past the page table"),
        (SPANS, spans(0, 40, 0, HUGE), "past the page table"),
        (TABLE, lambda table: table + 1, "outside the cache"),
        (TABLE, lambda table: table - 1, "page -1 is outside the cache, which has 2"),
        (POOL, lambda pool: pool[:1], "outside the cache"),
        (POOL, lambda pool: pool.reshape(4, -1), "wrong size"),
    ],
)
def test_an_input_of_attention(index, change, words):
    layer = Layer([40])
    file, inputs, attributes = layer.arguments([(0, 0, 40)])
    inputs[index] = change(inputs[index])
    with pytest.raises(Exception, match=words):
        run("PagedAttention", file, inputs, attributes, cache_type="fp32")
    assert (layer.pool == 0xFF).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kv_heads": 0}, "must divide"),
        ({"kv_heads": 3}, "must divide"),
        ({"layer": 2}, "out of range"),
        ({"window": -1}, "negative"),
        ({"head_dim": 14}, "multiple of 16"),
        ({"head_dim": 528}, "up to 512"),
        ({"frequencies": [1.0] * 16}, "RoPE"),
        ({"gated": 1}, "wrong shape"),
        ({"q_norm": 0}, "outside the data file"),
    ],
)
def test_an_attribute_of_attention(change, words):
    file, inputs, attributes = Layer([40]).arguments([(0, 0, 40)])
    with pytest.raises(Exception, match=words):
        run("PagedAttention", file, inputs, attributes | change, cache_type="fp32")


def test_the_other_operators():
    file, x = WeightFile(), torch.ones(2, 16)
    matrix = file.add_matrix(random_matrix(40, 1, 16, 8))
    norm = {"gain": 0, "epsilon": 0.1, "bias": -1, "gated": 0}
    for op, inputs, attributes, words in [
        ("KeepLast", [x, np.array([[0, 3, 3, 0]], np.int32)], {}, "do not add up"),
        ("AddNorm", [x, x[:1]], norm | {"columns": 16}, "wrong shape"),
        ("NormedProduct", [x], matrix | norm | {"gated": 1}, "multiple of 32"),
        ("FloatProduct", [x], {"rows": 16, "columns": 16, "matrix": 0}, "outside the data file"),
        ("Score", [x], {"columns": 16, "vector": 2**40}, "outside the data file"),
        ("Product", [x], matrix | {"bias": -1, "zeros": -1, "used_bits": 6}, "more bits than"),
        ("Head", [x], matrix | {"shortlist": 41, "rescored": 0}, "no longer than the vocabulary"),
    ]:
        with pytest.raises(Exception, match=words):
            run(op, file, inputs, attributes)


def test_an_instruction_set_that_is_not_there():
    with pytest.raises(Exception, match="no instruction set mmx"):
        run("KeepLast", WeightFile(), [torch.ones(1, 1), np.array([[0, 1, 1, 0]], np.int32)], {}, instruction_set="mmx")
