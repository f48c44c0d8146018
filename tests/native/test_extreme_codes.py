"""The quantized operators against doubles, on the codes that would saturate or overflow an integer sum.

Activations and scales are drawn on the kernels' own grids, so that neither is rounded. Integer sums are exact, and
all that is left is the rounding of float32: each step can add ROUNDING times the sum of the terms' sizes.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from operators import WeightFile, run
from qwen_export.model.weights import Quantized
from qwen_runtime.runners.native import library

ROUNDING = 2.0**-24
UNDERFLOW = 1e-20
LARGEST_SCALE = 2**15 - 1
SILU_SLOPE = 1.1  # at its steepest

WIDTHS = [(4, False), (4, True), (5, False), (6, False), (8, False), (8, True)]
BLOCKS = [16, 32, 64, 128, 256]
TOKENS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 127, 128, 129]


@dataclass(frozen=True)
class Case:
    width: tuple[int, bool]  # bits, and whether there are zero points
    block: int
    tokens: int
    least_columns: int = 768
    exact: bool = False
    seed: int = 0

    @property
    def blocks(self):
        return -(-self.least_columns // self.block)

    @property
    def columns(self):
        return self.blocks * self.block

    @property
    def steps(self):
        """One for each block's addition, and a few to convert, scale and finish."""
        return self.blocks + 8


CASES = st.builds(
    Case,
    width=st.sampled_from(WIDTHS),
    block=st.sampled_from(BLOCKS),
    tokens=st.sampled_from(TOKENS),
    least_columns=st.sampled_from([32, 96, 512, 1280]),
    exact=st.booleans(),
    seed=st.integers(0, 999),
)


def on_cases(*token_counts):
    """Every width in every block at these counts, and then drawn cases."""

    def decorate(test):
        for case in (Case(width, block, tokens) for width in WIDTHS for block in BLOCKS for tokens in token_counts):
            test = example(case)(test)
        return settings(max_examples=20)(given(CASES)(test))

    return decorate


def in_turn(kinds, count, first=0):
    """`count` rows, which take the kinds in turn."""
    return torch.stack(torch.broadcast_tensors(*kinds))[(torch.arange(count) + first) % len(kinds), torch.arange(count)]


def extreme_matrix(case, rows):
    """Any 30 rows in a run have each kind of codes with each kind of zero point and of scales."""
    (bits, zero_points), grid = case.width, (rows, case.blocks)
    top, either = 2**bits - 1, torch.randint(2, (*grid, case.block))
    mixed = [top * either, top // 2 + either, torch.randint_like(either, top + 1)]
    codes = in_turn([torch.tensor(top), torch.tensor(0), *mixed], rows, case.seed)
    zeros = in_turn([torch.tensor(0), torch.tensor(top), torch.randint(top + 1, grid)], rows)
    zeros = zeros if zero_points else torch.full(grid, 2 ** (bits - 1))
    scales = in_turn([torch.tensor(LARGEST_SCALE), torch.randint(-LARGEST_SCALE, LARGEST_SCALE, grid)], rows)
    scales[:, 0] = LARGEST_SCALE
    return Quantized(codes.to(torch.uint8), scales / 2.0 ** (20 + bits), zeros.to(torch.uint8), bits)


def extreme_inputs(case):
    """Each block reaches 127 times a power of two."""
    torch.manual_seed(case.seed)
    shape = (case.tokens, case.blocks, case.block)
    anything = torch.randint(-127, 128, shape)
    anything[..., -1] = -127
    codes = in_turn([torch.tensor(127), torch.tensor(-127), torch.randint(2, shape) * 254 - 127, anything], case.tokens)
    return (codes.roll(case.seed, 0) / 2.0 ** torch.randint(6, 9, (case.tokens, case.blocks, 1))).flatten(1)


def product(x, matrix, steps, x_error=0):
    """In doubles, with how far float32 may be from it."""
    weights = ((matrix.codes.double() - matrix.zeros.unsqueeze(-1)) * matrix.scales.unsqueeze(-1)).flatten(1)
    return x.double() @ weights.T, (x.double().abs() * steps * ROUNDING + x_error) @ weights.abs().T + UNDERFLOW


def gated(x, gate, up, steps):
    (gates, gate_error), (ups, up_error) = product(x, gate, steps), product(x, up, steps)
    result = F.silu(gates) * ups
    carried = SILU_SLOPE * gate_error * (ups.abs() + up_error) + F.silu(gates).abs() * up_error
    return result, carried + 8 * ROUNDING * result.abs() + UNDERFLOW


def on_every_set(op, file, x, attributes, case):
    for name in library.instruction_sets():
        yield name, run(op, file, [x], attributes, threads=1, instruction_set=name, exact=int(case.exact))


def assert_within(actual, expected, error, instruction_set):
    assert actual.shape == expected.shape
    worst = ((actual - expected).abs() / error).max().item()
    assert worst <= 1, f"{instruction_set} is off by {worst:.3g} times what rounding allows"


@on_cases(1, 37)
def test_product(case):
    file, x, matrix = WeightFile(), extreme_inputs(case), extreme_matrix(case, 35)
    expected, error = product(x, matrix, case.steps)
    for name, [y] in on_every_set("Product", file, x, file.add_matrix(matrix) | {"bias": -1}, case):
        assert_within(y, expected, error, name)


@on_cases(6)
def test_gated_product(case):
    """The norm gives a whole row one factor, which leaves its codes as they were."""
    file, x, matrix = WeightFile(), extreme_inputs(case), extreme_matrix(case, 64)
    attributes = file.add_matrix(matrix) | {"bias": -1, "gain": file.add(torch.ones(case.columns))}
    normed, norm_steps = F.rms_norm(x.double(), [case.columns], eps=0.5), case.columns / 2 + 8
    expected, error = gated(normed, matrix[:32], matrix[32:], case.steps + norm_steps)
    for name, [y, _] in on_every_set("NormedProduct", file, x, attributes | {"epsilon": 0.5, "gated": 1}, case):
        assert_within(y, expected, error, name)


@on_cases(5)
def test_experts(case):
    """All of an expert's inner values are the same, so they too become codes of 127 or -127."""
    case = replace(case, least_columns=min(case.least_columns, 256))
    count, size = 3, case.block
    file, x, pairs = WeightFile(), extreme_inputs(case), extreme_matrix(case, 2 * count)
    gate_up = pairs[torch.arange(2 * count).view(count, 1, 2).expand(-1, size, -1).flatten()]
    down = extreme_matrix(replace(case, least_columns=size), count * case.columns)
    expected = error = 0
    for expert, rows in enumerate(torch.arange(count * case.columns).chunk(count)):
        own = gate_up[2 * size * expert : 2 * size * (expert + 1)]
        inner, inner_error = gated(x, own[0::2], own[1::2], case.steps)
        result, result_error = product(inner, down[rows], 16, inner_error)  # one block, a share and a sum
        expected, error = expected + result / count, error + result_error / count
    attributes = file.add_matrix(gate_up, "gate_up_") | file.add_matrix(down, "down_")
    attributes |= {"router": file.add(torch.zeros(case.columns, count)), "shared_gate": -1}
    attributes |= {"experts": count, "active": count, "normalized": 1}
    for name, [y] in on_every_set("Experts", file, x, attributes, case):
        assert_within(y, expected, error, name)


@on_cases(2)
def test_head(case):
    file, x, coarse = WeightFile(), extreme_inputs(case), extreme_matrix(case, 70)
    fine = extreme_matrix(replace(case, width=(8, case.width[1])), 70)
    attributes = file.add_matrix(coarse) | file.add_matrix(fine, "fine_") | {"shortlist": 32, "rescored": 1}
    first, first_error = product(x, coarse, case.steps)
    second, second_error = product(x, fine, case.columns + 2)  # a sum of floats
    for name, [logits, ids, _, bound] in on_every_set("Head", file, x, attributes, case):
        listed = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids.long(), True)
        assert_within(logits, second.where(listed, first), second_error.where(listed, first_error), name)
        assert (listed | (first - first_error <= bound)).all()
