"""The operators and inputs that images and adapters add, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from operators import WeightFile, assert_near, random_matrix, run
from qwen_export.model.rope import Rope, pair_tables, rotate
from qwen_export.read.factors import Factors
from qwen_export.write.adapter_body import adapter_body

SPANS = np.array([[5, 4, 1, 0]], np.int32)
ROPE = Rope(100, sections=(4, 3, 1))
ROPE_SETTINGS = {"frequencies": ROPE.frequencies(16).tolist(), "amplitude": 1.0, "row_pairs": 3, "column_pairs": 1}


@pytest.mark.parametrize(("tokens", "heads", "size"), [(4, 1, 16), (36, 3, 32), (132, 2, 64), (1100, 1, 16)])
def test_unmasked_attention(instruction_set, tokens, heads, size):
    qkv, angles = torch.randn(tokens, 3 * heads * size), torch.randn(tokens, size // 2)
    q, k, v = qkv.reshape(tokens, 3, heads, size).permute(1, 2, 0, 3)
    q, k = (rotate(each, angles.cos(), angles.sin()) for each in (q, k))
    expected = F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
    for exact, tolerance in [(1, 1e-5), (0, 5e-3)]:
        settings = {"instruction_set": instruction_set, "exact": exact}
        [actual] = run(
            "UnmaskedAttention", WeightFile(), [qkv, angles.cos(), angles.sin()], {"heads": heads}, **settings
        )
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("rows", [1, 4])
def test_rope_with_three_axes(rows):
    offsets = torch.randint(-5, 5, (rows, 3))
    expected = pair_tables((torch.arange(5, 9)[:, None] + offsets)[:, ROPE.axes(8)], ROPE.frequencies(16), 1)
    torch.testing.assert_close(run("Rope", WeightFile(), [SPANS, offsets], ROPE_SETTINGS), list(expected))


def test_rows_replace_and_then_add():
    x, rows, places = torch.randn(5, 16), torch.randn(2, 32), torch.tensor([3, 1])
    for level, own in enumerate(rows.chunk(2, 1)):
        [actual] = run("PutRows", WeightFile(), [x, rows, places], {"level": level})
        assert actual.equal(x.index_put((places,), own, accumulate=level > 0))


def adapted_product(pool, spans, x, matrix, **settings):
    file = WeightFile()
    attributes = file.add_matrix(matrix) | {"bias": -1, "adapted": 0}
    return run("Product", file, [x, x, np.frombuffer(pool, np.uint8).copy(), np.array(spans)], attributes, **settings)[
        0
    ]


def test_each_span_takes_its_own_adapter(instruction_set):
    matrix, x = random_matrix(45, 3, 16, 8), torch.randn(150, 48)
    first, second = (
        Factors(torch.randn(45, rank).bfloat16().float(), torch.randn(rank, 48).bfloat16().float()) for rank in (3, 9)
    )
    first.up[16:32] = 0
    pool = adapter_body([first], torch.bfloat16).ljust(4096, b"?") + adapter_body([second], torch.bfloat16)
    actual = adapted_product(
        pool, [[9, 1, 4096], [1, 1, -1], [140, 0, 0]], x, matrix, instruction_set=instruction_set, exact=1
    )
    changes = [second.up @ second.down, 0, first.up @ first.down]
    expected = [own @ (matrix.float() + change).T for own, change in zip(x.split([9, 1, 140]), changes, strict=True)]
    assert_near(actual, torch.cat(expected), 1e-4)


@pytest.mark.parametrize(
    ("field", "value"), [(0, 44), (2, 5), (2, 2**40), (3, 9), (4, 2**62), (5, -8), (6, 2), (6, 64)]
)
def test_a_damaged_adapter_is_refused(field, value):
    pool = np.frombuffer(adapter_body([Factors(torch.ones(45, 4), torch.ones(4, 48))], torch.bfloat16), np.uint8).copy()
    pool[:56].view(np.int64)[field] = value
    with pytest.raises(Exception, match=r"adapter|outside"):
        adapted_product(pool.tobytes(), [[2, 2, 0]], torch.ones(2, 48), random_matrix(45, 3, 16, 8))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("Rope", [SPANS, torch.zeros(3, 3).long()], ROPE_SETTINGS, "1 x 3 or 4 x 3"),
        ("PutRows", [torch.ones(2, 16), torch.ones(1, 16), torch.tensor([2])], {"level": 0}, "outside the 2 tokens"),
        ("PutRows", [torch.ones(2, 16), torch.ones(1, 16), torch.tensor([0])], {"level": 1}, "no level 1"),
        ("PutRows", [torch.ones(2, 16), torch.ones(2, 16), torch.tensor([0])], {"level": 0}, "as many places"),
        ("UnmaskedAttention", [torch.ones(2, 48), *torch.ones(2, 1, 8)], {"heads": 1}, "wrong shape"),
        ("UnmaskedAttention", [torch.ones(2, 48), *torch.ones(2, 2, 4)], {"heads": 2}, "multiple of 16"),
    ],
)
def test_bad_input(op, inputs, attributes, words):
    with pytest.raises(Exception, match=words):
        run(op, WeightFile(), inputs, attributes)
