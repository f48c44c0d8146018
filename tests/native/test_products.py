"""The operators without a cache, against torch, on each instruction set."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from operators import WeightFile, assert_near, random_matrix, run
from qwen_export.quantize.derived import derive
from qwen_export.quantize.packing import widen
from qwen_export.quantize.rounding import round_to_nearest

EXACT = 1e-4  # a block's scale is kept in 16 bits
ROUNDED = 0.02  # activations are rounded to 8


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, False), (4, True), (5, False), (6, False), (8, False), (8, True)]
)
@pytest.mark.parametrize(
    ("tokens", "rows", "blocks", "block"),
    [(1, 33, 3, 16), (7, 31, 1, 32), (13, 96, 5, 64), (131, 45, 3, 128), (2, 70, 2, 256), (0, 32, 1, 16)],
)
def test_product(instruction_set, tokens, rows, blocks, block, bits, zero_points):
    file, matrix = WeightFile(), random_matrix(rows, blocks, block, bits, zero_points)
    x, bias = torch.randn(tokens, blocks * block), torch.randn(rows)
    attributes, expected = file.add_matrix(matrix) | {"bias": file.add(bias)}, F.linear(x, matrix.float(), bias)
    [exact] = run("Product", file, [x], attributes, instruction_set=instruction_set, exact=1)
    [rounded] = run("Product", file, [x], attributes, instruction_set=instruction_set, threads=5)
    assert_near(exact, expected, EXACT)
    assert_near(rounded, expected, ROUNDED)
    assert rounded.equal(run("Product", file, [x], attributes, instruction_set="scalar", threads=1)[0])


@pytest.mark.parametrize("bits", [5, 6])
@pytest.mark.parametrize("block", [16, 32, 256])
def test_compact_codes_give_the_same_bits(bits, block):
    file, matrix, x = WeightFile(), random_matrix(33, 3, block, bits), torch.randn(2, 3 * block)
    wide, compact = (file.add_matrix(matrix, compact=compact) | {"bias": -1} for compact in (False, True))
    assert run("Product", file, [x], compact)[0].equal(run("Product", file, [x], wide)[0])


@pytest.mark.parametrize("block", [16, 32, 256])
def test_every_instruction_set_turns_inputs_alike(instruction_set, block):
    file, x = WeightFile(), torch.randn(3, 3 * block)
    attributes = file.add_matrix(dataclasses.replace(random_matrix(40, 3, block, 4), turned=True)) | {"bias": -1}
    [expected] = run("Product", file, [x], attributes, instruction_set="scalar")
    assert run("Product", file, [x], attributes, instruction_set=instruction_set)[0].equal(expected)


@pytest.mark.parametrize(("ordered", "turned"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("block", [16, 128])
def test_inputs_are_ordered_and_turned(block, ordered, turned):
    file, x, order = WeightFile(), torch.randn(19, 3 * block), torch.randperm(3 * block, dtype=torch.int32)
    matrix = dataclasses.replace(random_matrix(40, 3, block, 4), order=order if ordered else None, turned=turned)
    assert_near(
        run("Product", file, [x], file.add_matrix(matrix) | {"bias": -1}, exact=1)[0], x @ matrix.float().T, EXACT
    )


def test_score(instruction_set):
    file, x, vector = WeightFile(), torch.randn(5, 48), torch.randn(48, 1)
    [y] = run("Score", file, [x], {"columns": 48, "vector": file.add(vector)}, instruction_set=instruction_set)
    torch.testing.assert_close(y, x @ vector)


@pytest.mark.parametrize("gated", [0, 1])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("tokens", [1, 19, 130])
def test_normed_product(instruction_set, tokens, parts, gated):
    file, matrix = WeightFile(), random_matrix(96, 3, 16, 4)
    stream, gain, bias = list(torch.randn(parts, tokens, 48)), torch.randn(48), torch.randn(96)
    attributes = file.add_matrix(matrix) | {"bias": file.add(bias), "gain": file.add(gain), "epsilon": 0.1}
    y, total = run(
        "NormedProduct", file, stream, attributes | {"gated": gated}, instruction_set=instruction_set, exact=1
    )
    expected = F.linear(F.rms_norm(sum(stream), [48], gain, 0.1), matrix.float(), bias)
    assert_near(y, F.silu(expected[:, :48]) * expected[:, 48:] if gated else expected, EXACT)
    assert total.equal(sum(stream))


def test_add_norm(instruction_set):
    file, stream, gain = WeightFile(), list(torch.randn(2, 21, 80)), torch.randn(80)
    stream[0][3, 7] = 1e30  # its square overflows
    attributes = {"columns": 80, "gain": file.add(gain), "epsilon": 0.1}
    y, total = run("AddNorm", file, stream, attributes, instruction_set=instruction_set)
    assert y[3].isnan().all()
    assert_near(y[4:], F.rms_norm(sum(stream), [80], gain, 0.1)[4:], 1e-6)
    assert total.equal(sum(stream))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(instruction_set, value):
    file, x = WeightFile(), torch.randn(3, 64)
    x[1, 40] = value
    attributes = file.add_matrix(random_matrix(32, 2, 32, 4)) | {"bias": -1}
    [y] = run("Product", file, [x], attributes, instruction_set=instruction_set)
    assert y.isfinite().sum(1).tolist() == [32, 0, 32]


@pytest.mark.parametrize("tokens", [0, 1, 11])
def test_float_product(instruction_set, tokens):
    file, x, matrix = WeightFile(), torch.randn(tokens, 37), torch.randn(37, 48)
    attributes = {"rows": 48, "columns": 37, "matrix": file.add(matrix)}
    assert_near(run("FloatProduct", file, [x], attributes, instruction_set=instruction_set)[0], x @ matrix, 1e-6)


@pytest.mark.parametrize("zero_points", [False, True])
def test_embed(zero_points):
    file, table, ids = WeightFile(), random_matrix(9, 3, 16, 8, zero_points), torch.randint(9, (40,))
    assert run("Embed", file, [ids], file.add_matrix(table))[0].equal(table.float()[ids])


def test_rope_and_keep_last():
    spans = torch.tensor([[30000, 3, 2, 0], [0, 2, 0, 0], [7, 1, 1, 0]], dtype=torch.int32)
    frequencies, x = torch.rand(5), torch.randn(6, 3)
    cos, sin = run("Rope", WeightFile(), [spans], {"frequencies": frequencies.tolist(), "amplitude": 1.5})
    angles = torch.tensor([30000, 30001, 30002, 0, 1, 7]).unsqueeze(1) * frequencies
    torch.testing.assert_close([cos, sin], [1.5 * angles.cos(), 1.5 * angles.sin()])
    assert run("KeepLast", WeightFile(), [x, spans], {})[0].equal(x[[1, 2, 5]])


@pytest.mark.parametrize("rescored", [0, 1])
@pytest.mark.parametrize(("vocabulary", "count"), [(5, 5), (333, 64), (2101, 3)])
def test_head(instruction_set, vocabulary, count, rescored):
    file, x = WeightFile(), torch.randn(3, 32)
    coarse, fine = random_matrix(vocabulary, 2, 16, 4), random_matrix(vocabulary, 1, 32, 8)
    x[2, 0] = torch.nan
    attributes = file.add_matrix(coarse) | file.add_matrix(fine, "fine_") | {"shortlist": count, "rescored": rescored}
    logits, ids, listed, bound = run("Head", file, [x], attributes, instruction_set=instruction_set, exact=1)
    expected = F.linear(x[:2], coarse.float())
    best = expected.topk(count)
    if rescored:
        expected.scatter_(1, best.indices, F.linear(x[:2], fine.float()).gather(1, best.indices))
    assert_near(logits[:2], expected, EXACT)
    assert ids[:2].sort().values.tolist() == best.indices.sort().values.tolist()
    assert listed[:2].equal(logits[:2].gather(1, ids[:2].long()).sort(descending=True).values)
    torch.testing.assert_close(bound[:2, 0], best.values[:, -1], rtol=1e-3, atol=1e-3)
    assert bound[2].isnan()


@pytest.mark.parametrize("bits", [4, 5])
def test_a_coarse_table_from_changes_to_the_fine_one(bits):
    """Its rows have few changes, far apart; none; and large ones everywhere."""
    table, x, file = torch.randn(40, 640), torch.randn(2, 640), WeightFile()
    fine = round_to_nearest(table, 8)
    coarse = round_to_nearest(fine.float(), bits)
    coarse.codes[3, 4, 100] ^= 5
    coarse.codes[7] = torch.randint(2**bits, (5, 128))
    plain = file.add_matrix(coarse) | file.add_matrix(fine, "fine_") | {"shortlist": 2, "rescored": 1}
    changes, ends = derive(widen(coarse) if bits == 5 else coarse, bits, fine)
    derived = plain | {"codes": file.add(changes), "ends": file.add(ends)}
    assert run("Head", file, [x], derived)[0].equal(run("Head", file, [x], plain)[0])
    for damage in ({"codes": file.add(changes | 254)}, {"ends": file.add(ends.flip(0))}):
        with pytest.raises(Exception, match=r"lies past|outside the data file"):
            run("Head", file, [x], derived | damage)
