"""Keep a quantized release's integer codes as they are, in our blocks."""

from dataclasses import replace

import torch
from torch import Tensor

from qwen_export.model.table import FLOAT_MATRICES, Entry, layer_table
from qwen_export.model.weights import Quantized, Stage, block_size
from qwen_export.quantize.packing import widen
from qwen_export.quantize.rounding import round_to_nearest
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import EMBEDDING, HEAD, Header
from qwen_runtime.errors import InputError


def carried_bits(checkpoint: Checkpoint) -> int | None:
    """The width of its codes, if they can stay. Merging an adapter would change them."""
    if checkpoint.adapter_folder or not checkpoint.rounding:
        return None
    if not checkpoint.scheme:
        return checkpoint.rounding.code_bits
    first = next((entry for entry in checkpoint.entries.values() if entry.is_integer), None)
    return first.codes().bits if first else None


def carry(checkpoint: Checkpoint, stage: Stage) -> Stage:
    if stage.layer is None:
        return _with_table(checkpoint, stage)
    weights = dict(stage.weights)
    for name, entry in layer_table(checkpoint.config, stage.layer).items():
        headers = [checkpoint.entries[f"{stage.name}.{part}"] for part in entry.parts]
        if name not in FLOAT_MATRICES and any(each.is_integer for each in headers):
            weights[name] = matrix = _joined(entry, headers)
            if matrix.order is not None and name.startswith("experts."):
                raise _cannot(headers[0], "experts in act-order are not supported")
    return replace(
        stage, weights=weights | _alike({name: weights[name] for name in weights if name.startswith("experts.")})
    )


def _with_table(checkpoint: Checkpoint, stage: Stage) -> Stage:
    """Tables are held in 8 bits."""
    header = checkpoint.entries.get(EMBEDDING if stage.name == "embedding" or checkpoint.tied else HEAD)
    if "table" not in stage.weights or not (header and header.is_integer):
        return stage
    table = _in_blocks(header)
    return stage if table.order is not None else replace(stage, weights={**stage.weights, "table": widen(table)})


def _alike(experts: dict[str, Tensor | Quantized]) -> dict[str, Quantized]:
    """A layer's experts are stored together, so if they differ they take the widest codes and the smallest blocks."""
    if len({(each.bits, each.codes.shape[-1]) if isinstance(each, Quantized) else () for each in experts.values()}) < 2:
        return {}
    matrices = {name: each if isinstance(each, Quantized) else _in_8_bits(each) for name, each in experts.items()}
    block, bits = min(each.codes.shape[-1] for each in matrices.values()), max(each.bits for each in matrices.values())
    return {name: (widen(each) if bits == 8 else each).in_blocks_of(block) for name, each in matrices.items()}


def _in_8_bits(matrix: Tensor) -> Quantized:
    rounded = round_to_nearest(matrix, 8)
    assert isinstance(rounded, Quantized)
    return rounded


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
    if not header.is_integer:
        return _in_8_bits(header.load())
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
