"""What one pass through the whole model tells, before the first matrix is rounded."""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen_export.model.table import FLOAT_MATRICES
from qwen_export.quantize.backward import backward
from qwen_export.quantize.gptq import Moments, add_products
from qwen_export.quantize.sensitivity import Sensitivity
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import width_key
from qwen_runtime.for_export import return_freed_memory

_SEQUENCES = 10


class Foresight(NamedTuple):
    sensitivities: dict[str, Sensitivity]  # by `width_key`. An expert sees too few tokens to have one.
    head_moments: Moments


def look_ahead(checkpoint: Checkpoint, ids: Tensor) -> Foresight:
    sums = torch.zeros(checkpoint.config.hidden_size, checkpoint.config.hidden_size)

    def see_head(_table: Tensor, inputs: Tensor, _chances: Tensor) -> None:
        add_products(inputs, sums)

    sensitivities = {
        width_key(product.stage, product.name): Sensitivity.of(product.gradients)
        for product in backward(checkpoint, ids[:_SEQUENCES], "weighing each matrix's outputs", see_head)
        if "." not in product.name and product.name not in FLOAT_MATRICES
    }
    return_freed_memory()
    return Foresight(sensitivities, Moments(sums))
