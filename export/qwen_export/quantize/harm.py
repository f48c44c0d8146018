"""How much KL each matrix would cost at 4 bits, and the widths that spend a budget best.

To second order, an error e in a matrix's outputs costs (g · e)² / 2, where g is the gradient of the log-likelihood of a
token that the model itself draws. One pass forward and one back give g for all matrices, a layer at a time.
"""

import heapq
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import RESCORED_TOKENS, Ops, Residual, blank_past, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import Stage, Weight, block_size, row_chunks
from qwen_export.progress import progress
from qwen_export.quantize.calibration import turn_blocks, volumes
from qwen_export.quantize.gptq import Moments
from qwen_export.quantize.rotation import rotate
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import EMBEDDING
from qwen_export.recipe import HEAD, width_key

WIDTHS = (4, 5, 6, 8)
_NOISE = 0.0105  # a 4-bit grid's squared error on bell-shaped weights, as a share of their own square
_HEAD_TOKENS = 256  # at a time


@dataclass(frozen=True)
class Harms:
    at_four_bits: dict[str, float]
    weights_read: dict[str, float]  # by one step

    def total(self, widths: dict[str, int]) -> float:
        return sum(self._at(key, bits) for key, bits in widths.items())

    def mean_bits(self, widths: dict[str, int]) -> float:
        return sum(self.weights_read[key] * bits for key, bits in widths.items()) / sum(self.weights_read.values())

    def widths_within(self, budget: float) -> dict[str, int]:
        """Widen whatever removes the most harm for each byte, until the sum is within the budget.

        The last step may be a large one, such as the head's, so earlier ones that it made needless are taken back.
        """
        widths = dict.fromkeys(self.at_four_bits, WIDTHS[0])
        total, offers = self.total(widths), sorted(self._offer(key, WIDTHS[0]) for key in widths)
        steps: list[tuple[str, int, int]] = []
        while total > budget and offers:
            _, key, bits = heapq.heappop(offers)
            total -= self._at(key, widths[key]) - self._at(key, bits)
            steps.append((key, widths[key], bits))
            widths[key] = bits
            if bits < WIDTHS[-1]:
                heapq.heappush(offers, self._offer(key, bits))
        for key, narrower, bits in reversed(steps):
            added = self._at(key, narrower) - self._at(key, bits)
            if widths[key] == bits and total + added <= budget:
                widths[key], total = narrower, total + added
        return widths

    def _at(self, key: str, bits: int) -> float:
        return float(self.at_four_bits[key] / 4 ** (bits - 4))

    def _offer(self, key: str, bits: int) -> tuple[float, str, int]:
        wider = WIDTHS[WIDTHS.index(bits) + 1]
        return (self._at(key, wider) - self._at(key, bits)) / (self.weights_read[key] * (wider - bits)), key, wider


class _NotingOps(Ops):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.products: list[tuple[Weight, Tensor, Tensor]] = []  # a matrix, its inputs and its outputs

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = F.linear(x, dense(weight).float(), None if bias is None else dense(bias).float())
        if y.requires_grad:
            y.retain_grad()
            self.products.append((weight, x.detach().flatten(0, -2), y))
        return y


def measure_harms(checkpoint: Checkpoint, ids: Tensor) -> Harms:
    config, ops = checkpoint.config, _NotingOps(checkpoint.config)
    qwen, place = Qwen(config, ops), ops.place(ids, torch.ones_like(ids))

    def through(stage: Stage, x: Tensor) -> Tensor:
        assert stage.layer is not None
        (residual, update), _ = qwen.layer(
            stage.weights, stage.layer, Residual(x), place, blank_past(config, stage.layer, len(ids))
        )
        return residual + dense(update)

    streams = [dense(rotate(Stage("embedding", {"table": checkpoint.read(EMBEDDING)[ids]}), config).weights["table"])]
    for index in progress(range(config.layers), "measuring harm, forward", config.layers):
        streams.append(through(rotate(checkpoint.layer(index), config), streams[-1]))
    gradient, head_harm = _from_the_head(rotate(checkpoint.head(), config), config, streams.pop())
    found: dict[str, tuple[float, float]] = {HEAD: (head_harm, config.vocab_size * config.hidden_size)}
    for index in progress(reversed(range(config.layers)), "measuring harm, backward", config.layers):
        stage, x = rotate(checkpoint.layer(index), config), streams.pop().requires_grad_()
        ops.products.clear()
        through(stage, x).backward(gradient)
        gradient, names = dense(x.grad), {id(weight): name for name, weight in stage.weights.items()}
        for weight, inputs, outputs in ops.products:
            name, matrix = names[id(weight)], dense(weight).float()
            if name in FLOAT_MATRICES or not (block := block_size(matrix.shape[1])):
                continue
            if name == "down":
                matrix, inputs = turn_blocks(matrix, block), turn_blocks(inputs, block)
            felt = dense(outputs.grad).flatten(0, -2).square().sum(0) / ids.numel()
            harm, read = found.get(key := width_key(stage.name, name), (0.0, 0.0))
            harm += float(felt @ _output_noise(matrix, inputs)) / 2
            found[key] = harm, read + matrix.numel() * len(inputs) / ids.numel()
    return Harms({key: pair[0] for key, pair in found.items()}, {key: pair[1] for key, pair in found.items()})


def _output_noise(matrix: Tensor, inputs: Tensor) -> Tensor:
    """The variance of each output's error, after later columns have made up for what they can."""
    left = Moments(inputs * volumes(inputs)).upper.diagonal().square().sum() / len(inputs)
    return _NOISE * torch.cat([matrix[rows].square().mean(1) for rows in row_chunks(matrix)]) * left


def _from_the_head(stage: Stage, config: Config, stream: Tensor) -> tuple[Tensor, float]:
    """The gradient at the stream, and the harm of a coarse table, which only the unlikely tokens feel."""
    table, random = dense(stage.weights["table"]), torch.Generator().manual_seed(0)
    stream.requires_grad_()
    hidden = Qwen(config, _NotingOps(config)).head_input(stage.weights, Residual(stream)).flatten(0, 1)
    gradients, unlikely = [], torch.zeros(len(table))
    for part in hidden.detach().split(_HEAD_TOKENS):
        chances = (part @ table.T).softmax(-1)
        gradients.append(chances @ table - table[chances.multinomial(1, generator=random)[:, 0]])
        unlikely += chances.scatter_(1, chances.topk(min(RESCORED_TOKENS, len(table))).indices, 0).sum(0)
    hidden.backward(torch.cat(gradients))
    return dense(stream.grad), float(unlikely @ _output_noise(table, hidden.detach())) / len(hidden) / 2
