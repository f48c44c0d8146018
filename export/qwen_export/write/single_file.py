"""Whether the weights fit inside the .onnx file, which protobuf limits to 2 GiB."""

import math
from dataclasses import replace

from qwen_export.model.table import FLOAT_MATRICES, Shape, layer_table
from qwen_export.model.weights import block_size
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task

LIMIT = 2**31
_GRAPH_BYTES_PER_LAYER = 2**15


def check_fits(checkpoint: Checkpoint, recipe: Recipe, metadata: Metadata) -> None:
    size = estimate_size(checkpoint, recipe, metadata)
    if size < LIMIT:
        return
    smaller = {
        name: estimate_size(checkpoint, replace(recipe, precision=name, calibrate=False), metadata)
        for name in ("int8", "int4")
    }
    fitting = [f"--precision {name} ({size / 2**30:.2f} GiB)" for name, size in smaller.items() if size < LIMIT]
    remedy = f"{' or '.join(fitting)} would fit" if fitting else "no precision would fit; leave out --single-file"
    raise InputError(f"a single file would take {size / 2**30:.2f} GiB, and ONNX allows 2 GiB; {remedy}")


def estimate_size(checkpoint: Checkpoint, recipe: Recipe, metadata: Metadata) -> int:
    config, width = checkpoint.config, recipe.dtype.itemsize

    def matrix(rows: int, columns: int, bits: int | None) -> float:
        block = block_size(columns)
        return rows * columns * (bits / 8 + (width + bits / 8) / block if bits and block else width)

    def size_of(name: str, shape: Shape) -> float:
        quantized = len(shape) == 2 and name not in FLOAT_MATRICES
        return matrix(shape[0], shape[1], recipe.stored_bits) if quantized else math.prod(shape) * width

    hidden, entries = config.hidden_size, (layer_table(config, layer).items() for layer in range(config.layers))
    layers = sum(size_of(name, entry.shape) for table in entries for name, entry in table)
    tables = (1 if checkpoint.tied else 2) * matrix(config.vocab_size, hidden, recipe.bits and 8)
    coarse_bits = recipe.head_bits if config.task == Task.GENERATE else None
    if coarse_bits:
        tables += matrix(config.vocab_size, hidden, 4 if coarse_bits == 4 else 8)
    if recipe.rotated:  # the final gain becomes a matrix
        tables += hidden * hidden * width
    if recipe.is_half:  # RoPE's tables are stored
        tables += config.max_positions * config.head_dim * width
    return int(layers + config.layers * _GRAPH_BYTES_PER_LAYER + tables + len(metadata.tokenizer.encode()))
