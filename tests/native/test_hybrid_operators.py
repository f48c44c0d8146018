"""DeltaNet and the experts against the torch definition, on each instruction set."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from operators import WeightFile, assert_near, random_matrix, run
from qwen_export.model.config import DeltaNet, Experts
from qwen_export.model.ops.base import Ops, State
from qwen_export.model.rope import Rope

OPS = Ops(SimpleNamespace(rope=Rope(10.0), rotary_dim=2, norm_epsilon=1e-6))


class Recurrence:
    """The second layer of two."""

    def __init__(self, *sizes):
        self.net = net = DeltaNet((0, 1), *sizes)
        self.weights = {
            "conv": torch.randn(net.mixed_sizes[0], 1, net.kernel),
            "decay_rate": -torch.rand(net.value_heads),
            "step_bias": torch.randn(net.value_heads),
            "delta_norm": torch.randn(net.value_dim),
        }
        self.file, self.mixed = WeightFile(), torch.randn(75, sum(net.mixed_sizes))
        offsets = {name.replace("delta_norm", "gain"): self.file.add(weight) for name, weight in self.weights.items()}
        self.attributes = vars(net) | offsets | {"layer": 1, "layers": 2, "epsilon": 1e-6}
        self.pool = np.zeros((4, 2 * sum(np.prod(shape) for shape in net.state_shapes)), np.float32)

    def step(self, parts, change=None, **settings):
        """Each part is a start, an end, the state to read and the one to write."""
        spans = np.array([(start, end - start, 0, 0) for start, end, *_ in parts], np.int32)
        mixed, table = torch.cat([self.mixed[part[0] : part[1]] for part in parts]), [part[2:] for part in parts]
        inputs = [mixed, spans, np.array(table, np.int32), self.pool]
        return run("DeltaNet", self.file, inputs, self.attributes | (change or {}), **settings)[0]


@pytest.mark.parametrize("sizes", [(1, 1, 16, 16, 2), (2, 6, 32, 48, 4), (1, 2, 128, 128, 5)], ids=str)
def test_delta_net_gives_the_same_bits_in_any_pieces(instruction_set, sizes):
    layer = Recurrence(*sizes)
    blank = State(*(torch.zeros(1, *shape) for shape in layer.net.state_shapes))
    expected, _ = OPS.delta_net(layer.net, layer.mixed[None], layer.weights, blank, None, 1)
    whole = layer.step([(0, 75, 0, 1)], instruction_set=instruction_set, threads=1)
    assert_near(whole, expected[0], 1e-4)
    steps = [[(0, 1, 0, 1), (0, 3, 0, 2)], [(3, 4, 2, 3)], [(4, 75, 3, 2)]]
    assert torch.cat([layer.step(parts, instruction_set=instruction_set, threads=5) for parts in steps])[1:].equal(
        whole
    )
    assert not layer.pool[0].any() and not layer.pool[:, : layer.pool.shape[1] // 2].any()


@pytest.mark.parametrize(
    ("parts", "change", "words"),
    [
        ([(0, 5, 0, 4)], {}, "outside the pool"),
        ([(0, 5, -1, 1)], {}, "outside the pool"),
        ([(0, 5, 1, 1)], {}, "also used elsewhere"),
        ([(0, 5, 0, 1), (0, 5, 1, 2)], {}, "also used elsewhere"),
        ([(0, 5, 0)], {}, "two states"),
        ([(0, 5, 0, 1)], {"layers": 3}, "wrong size"),
        ([(0, 5, 0, 1)], {"layer": 2}, "out of range"),
        ([(0, 5, 0, 1)], {"key_heads": 0}, "must divide"),
        ([(0, 5, 0, 1)], {"key_dim": 8}, "multiple of 16"),
        ([(0, 5, 0, 1)], {"kernel": 1}, "2 to 16"),
        ([(0, 5, 0, 1)], {"conv": 2**40}, "outside the data file"),
    ],
    ids=str,
)
def test_bad_input_to_delta_net(parts, change, words):
    layer = Recurrence(1, 2, 16, 16, 4)
    with pytest.raises(Exception, match=words):
        layer.step(parts, change)
    assert not layer.pool.any()


def mixture(experts, bits):
    """The file, the attributes, and the weights as the definition takes them."""
    file, router = WeightFile(), torch.randn(experts.count, 64) / 8
    gate_up = random_matrix(experts.count * 2 * experts.size, 4, 16, bits)
    down = random_matrix(experts.count * 64, experts.size // 16, 16, bits)
    attributes = file.add_matrix(gate_up, "gate_up_") | file.add_matrix(down, "down_") | {"router": file.add(router.T)}
    attributes |= {"experts": experts.count, "active": experts.active, "normalized": int(experts.normalized)}
    weights = {"router": router}
    for number, (pairs, own) in enumerate(
        zip(gate_up.float().chunk(experts.count), down.float().chunk(experts.count), strict=True)
    ):
        weights |= {f"experts.{number}.gate_up": torch.cat([pairs[0::2], pairs[1::2]]), f"experts.{number}.down": own}
    return file, attributes | {"shared_gate": -1}, weights


@pytest.mark.parametrize(
    ("tokens", "count", "active", "size", "bits"), [(1, 7, 3, 16, 4), (150, 2, 2, 48, 8), (9, 20, 1, 32, 4)]
)
@pytest.mark.parametrize("normalized", [False, True])
def test_experts(instruction_set, tokens, count, active, size, bits, normalized):
    experts = Experts((0,), count, active, size, normalized, 0)
    file, attributes, weights = mixture(experts, bits)
    x, shared, gate = torch.randn(tokens, 64), torch.randn(tokens, 64), torch.randn(64, 1)
    expected = OPS.routed(experts, x, x @ weights["router"].T, weights)
    assert_near(run("Experts", file, [x], attributes, instruction_set=instruction_set, exact=1)[0], expected, 3e-4)
    attributes["shared_gate"] = file.add(gate)
    [whole] = run("Experts", file, [x, shared], attributes, instruction_set=instruction_set, threads=5)
    assert_near(whole, expected + shared * (x @ gate).sigmoid(), 0.05)
    assert whole[-1:].equal(run("Experts", file, [x[-1:], shared[-1:]], attributes, instruction_set=instruction_set)[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"active": 5}, "no more active"),
        ({"experts": 2}, "do not fit"),
        ({"router": 2**40}, "outside the data file"),
        ({"shared_gate": 0}, "go together"),
    ],
    ids=str,
)
def test_bad_input_to_the_experts(change, words):
    file, attributes, _ = mixture(Experts((0,), 4, 2, 16, True, 0), 4)
    with pytest.raises(Exception, match=words):
        run("Experts", file, [torch.ones(2, 64)], attributes | change)
