"""A layer's experts as two stacks, which is how every graph reads them."""

import torch
from torch import Tensor

from qwen_export.model.table import expert_prefix
from qwen_export.model.weights import Quantized, Stage

_SMALLEST_BLOCK = 16


def stack_experts(stage: Stage) -> dict[str, Tensor | Quantized]:
    """The stage's weights, with experts.gate_up and experts.down, each [experts, rows, ...], for its experts."""
    weights = dict(stage.weights)
    count = sum(name.startswith("experts.") for name in weights) // 2
    if count == 0:
        return weights
    matrices = {
        kind: [weights.pop(expert_prefix(number) + kind) for number in range(count)] for kind in ("gate_up", "down")
    }
    # The kernels want each gate's row beside its up row, and one size of block and of code for both stacks.
    paired = torch.arange(matrices["gate_up"][0].shape[0]).reshape(2, -1).T.flatten()
    quantized = [each for own in matrices.values() for each in own if isinstance(each, Quantized)]
    block = min(map(_largest_safe_block, quantized), default=0)
    bits = max((each.bits for each in quantized), default=0)
    for kind, own in matrices.items():
        rows = paired if kind == "gate_up" else slice(None)
        parts = [_parts(matrix, block) for matrix in own]
        stacks = [_stack([tensors[index] for tensors in parts], rows) for index in range(len(parts[0]))]
        weights[f"experts.{kind}"] = (
            Quantized(stacks[0], stacks[1], stacks[2], bits) if isinstance(own[0], Quantized) else stacks[0]
        )
    return weights


def _largest_safe_block(matrix: Quantized) -> int:
    """ONNX Runtime before 1.31 misreads experts whose rows are one block, so such a block is halved if it can be."""
    _, blocks, block = matrix.codes.shape
    return block if blocks > 1 else max(block // 2, _SMALLEST_BLOCK)


def _parts(matrix: Tensor | Quantized, block: int) -> list[Tensor]:
    if isinstance(matrix, Tensor):
        return [matrix]
    matrix = matrix.in_blocks_of(block)
    return [matrix.codes, matrix.scales, matrix.zeros]


def _stack(tensors: list[Tensor], rows: Tensor | slice) -> Tensor:
    stack = tensors[0].new_empty(len(tensors), *tensors[0].shape)
    for number, tensor in enumerate(tensors):
        stack[number] = tensor[rows]
    return stack
