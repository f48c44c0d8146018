"""Unquantized matrices: no form, layout, batch or instruction set changes a bit."""

import pytest
import torch
import torch.nn.functional as F

from operators import WeightFile, assert_near, run
from qwen_export.model.float_forms import FloatForm, Holding, narrowest_holding

WHOLE = Holding(FloatForm.FLOAT32)
# Few high bytes of normal weights are among these, so most steps have several corrections.
POOR_TABLE = Holding(FloatForm.INDEXED, tuple(range(0x30, 0x40)))


def product(x, matrix, layout=None, bias=None, **settings):
    file = WeightFile()
    return run("Product", file, [x], file.add_floats(matrix, **layout or {}) | {"bias": file.add(bias)}, **settings)[0]


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 33, 37), (3, 64, 300), (13, 530, 48), (131, 45, 260)])
def test_every_form_gives_the_same_bits(instruction_set, tokens, rows, columns):
    x, bias, matrix = torch.randn(tokens, columns), torch.randn(rows), torch.randn(rows, columns).half().bfloat16()
    expected = product(x, matrix, {"holding": WHOLE}, bias, instruction_set="scalar", threads=1)
    assert_near(expected, F.linear(x, matrix.float(), bias), 1e-6)
    for layout in [
        {},
        {"holding": POOR_TABLE, "transposed": False},
        {"holding": Holding(FloatForm.BFLOAT16), "stored": torch.bfloat16},
        {"holding": Holding(FloatForm.FLOAT16), "stored": torch.float16, "transposed": False},
        {"holding": WHOLE},
    ]:
        assert product(x, matrix, layout, bias, instruction_set=instruction_set, threads=3).equal(expected)
    assert product(x[-1:], matrix, bias=bias, instruction_set=instruction_set).equal(expected[-1:])


@pytest.mark.parametrize(
    ("dtype", "holding"), [(torch.bfloat16, POOR_TABLE), (torch.bfloat16, None), (torch.float16, None)], ids=str
)
def test_every_finite_half_comes_back(instruction_set, dtype, holding):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    matrix = every.nan_to_num(0, 0, 0).reshape(-1, 8)
    assert product(torch.eye(8), matrix, {"holding": holding}, instruction_set=instruction_set).equal(matrix.T)


def test_a_gated_matrix(instruction_set):
    file, x, gain, matrix = WeightFile(), torch.randn(5, 48), torch.randn(48), torch.randn(96, 48).bfloat16()
    attributes = file.add_floats(matrix) | {"bias": -1, "gain": file.add(gain), "epsilon": 0.1, "gated": 1}
    gates, ups = F.linear(F.rms_norm(x, [48], gain, 0.1), matrix.float()).chunk(2, 1)
    assert_near(
        run("NormedProduct", file, [x], attributes, instruction_set=instruction_set)[0], F.silu(gates) * ups, 1e-5
    )


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_embed(stored):
    file, table, ids = WeightFile(), torch.randn(9, 48).to(stored), torch.randint(9, (40,))
    attributes = file.add_floats(table, stored, transposed=False)
    assert run("Embed", file, [ids], attributes)[0].equal(table.float()[ids])
    with pytest.raises(Exception, match="outside the vocabulary"):
        run("Embed", file, [ids + 9], attributes)


@pytest.mark.parametrize("holding", [POOR_TABLE, Holding(FloatForm.BFLOAT16), Holding(FloatForm.FLOAT16)], ids=str)
def test_a_form_that_would_lose_a_bit_is_refused(instruction_set, holding):
    matrix = torch.ones(40, 16)
    matrix[37, 5] += 2**-20
    with pytest.raises(Exception, match="more bits than"):
        product(torch.ones(1, 16), matrix, {"holding": holding}, instruction_set=instruction_set)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"rows": 41}, "outside the data file"),
        ({"columns": 0}, "out of range"),
        ({"stored": 3}, "cannot be stored"),
        ({"held": 4}, "cannot be stored"),
        ({"high_bytes": [1]}, "16 entries"),
    ],
)
def test_bad_attributes_are_refused(damage, words):
    file = WeightFile()
    with pytest.raises(Exception, match=words):
        run("Product", file, [torch.ones(1, 16)], file.add_floats(torch.ones(40, 16)) | {"bias": -1} | damage)


def test_the_narrowest_form_follows_the_values():
    normal = torch.randn(256, 256)
    spread = normal * 2.0 ** torch.randint(-40, 0, (256, 1))
    matrices = [normal.bfloat16().float(), spread.bfloat16(), normal.half().float(), normal]
    forms = [FloatForm.INDEXED, FloatForm.BFLOAT16, FloatForm.FLOAT16, FloatForm.FLOAT32]
    assert [narrowest_holding(matrix).form for matrix in matrices] == forms
