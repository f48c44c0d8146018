"""How much KL each matrix would cost at 4 bits, and the widths that spend a budget best."""

import heapq
from dataclasses import dataclass

import torch
from torch import Tensor

from qwen_export.model.ops.base import RESCORED_TOKENS
from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.model.weights import block_size, row_chunks
from qwen_export.quantize.backward import backward
from qwen_export.quantize.calibration import turn_blocks
from qwen_export.quantize.gptq import Moments, add_products
from qwen_export.quantize.passes import volumes
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import HEAD, width_key

WIDTHS = (4, 5, 6, 8)
_NOISE = 0.0105  # a 4-bit grid's squared error on bell-shaped weights, as a share of their own square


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


def measure_harms(checkpoint: Checkpoint, ids: Tensor) -> Harms:
    config, head = checkpoint.config, _HeadHarm()
    found: dict[str, tuple[float, float]] = {}
    for stage, name, matrix, inputs, gradients in backward(checkpoint, ids, "measuring harm", head.see):
        if name in FLOAT_MATRICES or not (block := block_size(matrix.shape[1])):
            continue
        if name == "down":
            inputs = turn_blocks(inputs, block)
        felt = gradients.square().sum(0) / ids.numel()
        harm, read = found.get(key := width_key(stage, name), (0.0, 0.0))
        harm += float(felt @ _row_noise(matrix)) * _noise_left(inputs) / 2
        found[key] = harm, read + matrix.numel() * len(inputs) / ids.numel()
    found[HEAD] = head.total(), config.vocab_size * config.hidden_size
    return Harms({key: pair[0] for key, pair in found.items()}, {key: pair[1] for key, pair in found.items()})


class _HeadHarm:
    """Of a coarse table, which only the unlikely tokens feel."""

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._noise, self._felt = torch.empty(0), 0.0

    def see(self, table: Tensor, inputs: Tensor, chances: Tensor) -> None:
        if not self._inputs:
            self._noise = _row_noise(table)
        self._inputs.append(inputs)
        likely = chances.topk(min(RESCORED_TOKENS, len(table))).indices
        self._felt += float(chances.scatter_(1, likely, 0).sum(0) @ self._noise)

    def total(self) -> float:
        inputs = torch.cat(self._inputs)
        return self._felt * _noise_left(inputs) / len(inputs) / 2


def _row_noise(matrix: Tensor) -> Tensor:
    return _NOISE * torch.cat([matrix[rows].float().square().mean(1) for rows in row_chunks(matrix)])


def _noise_left(inputs: Tensor) -> float:
    """What turns a row's noise into its output's variance, after later columns have made up for what they can."""
    return float(Moments(add_products(inputs * volumes(inputs))).upper.diagonal().square().sum()) / len(inputs)
