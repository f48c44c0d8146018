"""Keep a quantized release's integer codes as they are, in our blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from qwen_export.model.table import FLOAT_MATRICES, Entry, layer_table
from qwen_export.model.weights import Quantized, Stage, block_size
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.quantized import Coded
from qwen_export.read.tensors import Header
from qwen_runtime.errors import InputError


def carried_bits(checkpoint: Checkpoint) -> int | None:
    """The width of its codes, if they can stay. Merging an adapter would change them."""
    coded = (entry for entry in checkpoint.entries.values() if isinstance(entry, Coded) and entry.is_integer)
    first = next(coded, None)
    return first.codes().bits if first and not checkpoint.adapter_folder else None


def carry(checkpoint: Checkpoint, stage: Stage) -> Stage:
    assert stage.layer is not None
    weights = dict(stage.weights)
    for name, entry in layer_table(checkpoint.config, stage.layer).items():
        headers = [checkpoint.entries[f"{stage.name}.{part}"] for part in entry.parts]
        if name not in FLOAT_MATRICES and any(isinstance(each, Coded) and each.is_integer for each in headers):
            weights[name] = matrix = _joined(entry, headers)
            if matrix.order is not None and name.startswith("experts."):
                raise _cannot(headers[0], "experts in act-order are not supported")
    return replace(stage, weights=weights)


def _joined(entry: Entry, headers: list[Header]) -> Quantized:
    parts = [_in_blocks(header) for header in headers]
    if len({None if part.order is None else tuple(part.order.tolist()) for part in parts}) > 1:
        raise _cannot(headers[0], "the matrices that share its input take that in different orders")
    block = min(part.codes.shape[-1] for part in parts)
    parts = [part.in_blocks_of(block) for part in parts]
    codes, scales, zeros = (
        entry.join([getattr(part, name) for part in parts]) for name in ("codes", "scales", "zeros")
    )
    return Quantized(codes, scales, zeros, max(part.bits for part in parts), parts[0].order)


def _in_blocks(header: Header) -> Quantized:
    if not (isinstance(header, Coded) and header.is_integer):
        rounded = round_to_nearest(header.load(), 8)
        assert isinstance(rounded, Quantized)
        return rounded
    codes, zeros, scales, groups, bits = header.codes()
    order: Tensor = groups.argsort(stable=True)
    sizes = [block_size(size) for size in groups.bincount().tolist() if size]
    if None in sizes:
        raise _cannot(header, "its groups are not multiples of 16")
    block, largest_zero = min(filter(None, sizes)), int(zeros.max())
    if largest_zero > 255:
        raise _cannot(header, "a zero point does not fit 8 bits")
    own = groups[order][::block]
    return Quantized(
        codes[:, order].reshape(len(codes), -1, block).to(torch.uint8),
        scales[:, own],
        zeros[:, own].to(torch.uint8),
        bits if largest_zero < 2**bits else 8,
        None if order.equal(torch.arange(len(order))) else order.int(),
    )


def _cannot(header: Header, reason: str) -> InputError:
    return InputError(
        f"{header.key}: its codes cannot carry over, since {reason}; pass --precision int8 to round again"
    )
