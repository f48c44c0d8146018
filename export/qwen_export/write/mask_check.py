"""Make a graph fail on a padded batch that it would get wrong, as other hosts send by default."""

import onnx_ir as ir
import torch
from torch import Tensor

from qwen_export.model.ops.base import Place
from qwen_export.model.ops.portable import PortableOps, node

_FLOAT, _INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)
_FAILURE = "This graph cannot take that padding: send one prompt at a time"


def unless_padded(logits: Tensor, ops: PortableOps, input_ids: Tensor, mask: Tensor, place: Place) -> Tensor:
    """The same logits. With such padding, a Gather is out of range: the CPU fails there, and a GPU gives infinities."""

    def op(name: str, *inputs: Tensor, **attributes: int) -> Tensor:
        return node(name, inputs, (1, 1), torch.float32, **attributes)

    def columns(x: Tensor, end: int) -> Tensor:
        return op("Slice", x, ops.integers(0), ops.integers(end), ops.integers(1))

    def by_row(x: Tensor) -> Tensor:
        return op("ReduceSum", x, ops.integers(1))

    given, one = op("Cast", mask, to=_FLOAT), node("Constant", [], (), torch.float32, value_float=1.0)
    after_a_gap = op("Sub", given, columns(op("Concat", columns(given, 1), given, axis=1), -1))
    new = op("Clip", op("Cast", input_ids, to=_FLOAT), one, one)
    # A recurrent state takes in any padding. Otherwise a row only has to reach the positions that get logits.
    needed = by_row(new)
    if not ops.config.delta_net:
        needed = op("Add", op("Sub", needed, by_row(ops.keep_last(new, place))), one)
    faults = op("Relu", op("Concat", after_a_gap, op("Sub", needed, by_row(given)), axis=1))
    count = op("ReduceSum", faults, keepdims=0)
    index = node("Cast", [op("Add", count, count)], (), torch.int64, to=_INT64)
    table = node("Constant", [], (2,), torch.float32, value_floats=[1.0, 0.0])
    divisor = op("Gather", table, index)  # past the end, some GPUs give 0 and others the last entry
    return node("Div", [logits, divisor], logits.shape, logits.dtype)


def name_the_failure(graph: ir.Graph) -> None:
    """ONNX Runtime's error quotes the node's name, which is the only way to say why."""
    divide = graph.outputs[0].producer()
    gather = divide and divide.inputs[1] and divide.inputs[1].producer()
    assert isinstance(gather, ir.Node)
    gather.name = _FAILURE
