"""The gradient at every matrix's outputs, of the log-likelihood of tokens that the model itself draws.

To second order, an error e in a matrix's outputs costs (gradient · e)² / 2 of KL. One pass forward and one back give
all of them, for the rotated model, a layer at a time.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Residual, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.weights import Stage, Weight
from qwen_export.progress import progress
from qwen_export.quantize.passes import PassOps, through
from qwen_export.quantize.products import factor, rough_product
from qwen_export.quantize.rotation import rotate
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import EMBEDDING

_HEAD_TOKENS = 256  # at a time

SeeHead = Callable[[Tensor, Tensor, Tensor], None]  # takes the table, some tokens' inputs to it, and their chances


class Product(NamedTuple):
    stage: str
    name: str
    matrix: Tensor
    inputs: Tensor  # [tokens, columns]
    gradients: Tensor  # [tokens, rows]


def backward(checkpoint: Checkpoint, ids: Tensor, label: str, see_head: SeeHead | None = None) -> Iterator[Product]:
    config, ops = checkpoint.config, _NotingOps(checkpoint.config)
    stream = dense(rotate(Stage("embedding", {"table": checkpoint.read(EMBEDDING)[ids]}), config).weights["table"])
    entering = []
    for index in progress(range(config.layers), f"{label}, forward", config.layers):
        entering.append(stream.bfloat16())
        stream = through(ops, rotate(checkpoint.layer(index), config), stream)
    gradient = _from_the_head(rotate(checkpoint.head(), config), config, stream, see_head)
    for index in progress(reversed(range(config.layers)), f"{label}, backward", config.layers):
        stage, stream = rotate(checkpoint.layer(index), config), entering.pop().float().requires_grad_()
        through(ops, stage, stream).backward(gradient)
        gradient, names = dense(stream.grad), {id(weight): name for name, weight in stage.weights.items()}
        while ops.products:
            weight, inputs, outputs = ops.products.pop()
            yield Product(stage.name, names[id(weight)], dense(weight), inputs, dense(outputs.grad).flatten(0, -2))


class _NotingOps(PassOps):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.products: list[tuple[Weight, Tensor, Tensor]] = []  # a matrix, its inputs and its outputs

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = super().linear(x, weight, bias)
        if y.requires_grad:
            y.retain_grad()
            self.products.append((weight, x.detach().flatten(0, -2), y))
        return y


def _from_the_head(stage: Stage, config: Config, stream: Tensor, see: SeeHead | None) -> Tensor:
    """The gradient at the stream."""
    table, random = dense(stage.weights["table"]), torch.Generator().manual_seed(0)
    hidden = Qwen(config, PassOps(config)).head_input(stage.weights, Residual(stream.requires_grad_())).flatten(0, 1)
    gradients, rough_table = [], factor(table)
    for part in hidden.detach().split(_HEAD_TOKENS):
        chances = (part @ table.T).softmax(-1)
        drawn = torch.searchsorted(chances.cumsum(-1), torch.rand(len(part), 1, generator=random))[:, 0]
        gradients.append(rough_product(chances, rough_table) - table[drawn.clamp(max=len(table) - 1)])
        if see:
            see(table, part, chances)
    hidden.backward(torch.cat(gradients))
    return dense(stream.grad)
