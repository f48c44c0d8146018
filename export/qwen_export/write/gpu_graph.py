"""A step for GPUs: the same definition over the same weights, carried in the metadata. format/gpu.py has its names."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import RESCORED_TOKENS, Images
from qwen_export.model.ops.gpu import GpuOps, PackedPlace, Pools
from qwen_export.model.qwen import Qwen
from qwen_export.recipe import Recipe
from qwen_export.write.datafile import Extent, PackedExtents, as_weight
from qwen_export.write.graph import IR_VERSION, OPSET
from qwen_export.write.native_graph import AllStored, OffsetOf, encode
from qwen_runtime.format import contract, gpu
from qwen_runtime.format.contract import Task

_FLOAT, _HALF, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64
_WIDEST_GROUP = 2048  # that TopK takes in one dispatch; a whole vocabulary takes over 170
_LOWEST = np.finfo(np.float32).min


def gpu_entries(config: Config, _: Recipe, stored: AllStored, offset_of: OffsetOf) -> dict[str, Any]:
    stacks = [item for stage in stored.values() for name, item in stage.items() if name.startswith("experts.")]
    frequencies = config.rope.frequencies(config.rotary_dim).tolist()
    settings = gpu.Settings(
        heads=config.heads,
        frequencies=frequencies,
        amplitude=float(config.rope.amplitude),
        axes=config.rope.axes(len(frequencies)) if config.vision else [0] * len(frequencies),
        image_width=config.vision.levels * config.hidden_size if config.vision else 0,
        experts=config.experts is not None,
        experts_have_zeros=any(isinstance(stack, PackedExtents) and stack.zeros for stack in stacks),
    )
    step = _Recording(config).step(stored, offset_of)
    return {"gpu_graph": step, "gpu_copy_graph": _Recording(config).copy(), "gpu_settings": asdict(settings)}


class _Recording:
    def __init__(self, config: Config) -> None:
        self._config, self._ops, self._inputs = config, GpuOps(config), list[ir.Value]()
        self._page_shape: list[int | str] = ["pages", "page_tokens", config.kv_heads, config.head_dim]

    def step(self, stored: AllStored, offset_of: OffsetOf) -> str:
        config, ops = self._config, self._ops

        def stand_in(extent: Extent) -> Tensor:
            tensor, place = extent.stand_in("meta"), (contract.WEIGHTS, offset_of(extent), extent.length)
            ops.stored[tensor] = ir.ExternalTensor(*place, extent.dtype, shape=ir.Shape(extent.shape), name=extent.name)
            return tensor

        weights = {name: {key: as_weight(item, stand_in) for key, item in own.items()} for name, own in stored.items()}
        ids, pools = self._input(contract.INPUT_IDS, _INT32, ["tokens"]), list(map(self._pools, range(config.layers)))
        logits, written = Qwen(config, ops).forward(weights, ids, self._place(), pools)
        outputs = {contract.LOGITS: (logits, _FLOAT)}
        if config.task == Task.GENERATE:
            outputs[gpu.SHORTLIST] = self._shortlist(logits), _FLOAT
        for layer, pair in enumerate(written):
            for name, pool in zip(gpu.pool_names(layer, bool(config.delta_net_at(layer))), pair, strict=True):
                outputs[gpu.written(name)] = pool, _FLOAT if config.delta_net_at(layer) else _HALF
        return self._finish(outputs)

    def copy(self) -> str:
        """Of one page within one pool."""
        pool = self._input(gpu.POOL, _HALF, self._page_shape)
        source, target = self._input(gpu.SOURCE, _INT32, [1]), self._input(gpu.TARGET, _INT64, [1, 1])
        copied = self._ops.emit("ScatterND", pool, target, self._ops.emit("Gather", pool, source))
        return self._finish({gpu.written(gpu.POOL): (copied, _HALF)})

    def _place(self) -> PackedPlace:
        config, images, recurrence = self._config, None, []
        cos, sin = (self._input(name, _FLOAT, ["rope_rows", config.rotary_dim // 2]) for name in (gpu.COS, gpu.SIN))
        attention = [
            self._input(gpu.SPAN_STARTS, _INT32, ["span_edges"]),
            self._input(gpu.PAST_LENGTHS, _INT32, ["spans"]),
            self._input(contract.PAGE_TABLE, _INT32, ["spans", "width"]),
        ]
        if config.delta_net:
            recurrence = [
                self._input(gpu.SEQUENCE_STARTS, _INT32, ["sequence_edges"]),
                self._input(gpu.READ_STATES, _INT32, ["sequences"]),
                self._input(gpu.WRITTEN_STATES, _INT64, ["sequences", 1]),
            ]
        if config.vision:
            rows = self._input(contract.IMAGE_ROWS, _FLOAT, ["tokens", config.vision.levels * config.hidden_size])
            images = Images(cos, rows, self._input(gpu.IS_TEXT, _FLOAT, ["tokens", 1]))
        rope_rows, kept = self._input(gpu.ROPE_ROWS, _INT64, ["heads", 1]), self._input(gpu.KEPT_ROWS, _INT32, ["kept"])
        return PackedPlace(cos, sin, rope_rows, kept, attention, self._bounds(), recurrence, images=images)

    def _bounds(self) -> Tensor:
        """Attention reads these on the host, where a captured step may bind nothing. So they come from shapes."""
        ops, first = self._ops, len(self._ops.nodes)
        lengths = [ops.emit("Shape", self._input(name, _INT32, [name])) for name in (gpu.LONGEST_SPAN, gpu.REACH)]
        bounds = ops.cast(ops.emit("Concat", *lengths, axis=0), _INT32)
        for node, name in zip(ops.nodes[first:], gpu.HOST_NODES, strict=True):
            node.name = name
        return bounds

    def _pools(self, layer: int) -> Pools:
        net = self._config.delta_net_at(layer)
        first, second = gpu.pool_names(layer, net is not None)
        if net is None:
            return Pools(self._input(first, _HALF, self._page_shape), self._input(second, _HALF, self._page_shape))
        conv = self._input(first, _FLOAT, ["states", *net.state_shapes[0]])
        return Pools(conv, self._input(second, _FLOAT, ["states", net.value_heads, net.value_dim, net.key_dim]))

    def _shortlist(self, logits: Tensor) -> Tensor:
        """The best of each group go on to the next round. Ids are floats here, since WebGPU has little for int64."""
        ops, width = self._ops, self._config.vocab_size
        count, groups = min(RESCORED_TOKENS, width), _groups_for(width)
        size, best = -(-width // groups), logits
        if padding := groups * size - width:
            best = ops.emit("Pad", best, ops.constant([0, 0, 0, padding]), ops.constant(_LOWEST, np.float32))
        best, places = ops.emit_many("TopK", [ops.shaped(best, groups, size), ops.constant([count])], 2)
        ids = ops.emit("Add", ops.cast(places, _FLOAT), ops.constant(size * np.arange(groups)[:, None], np.float32))
        while groups > 1:
            width, groups = groups * count, _groups_for(groups * count)
            best, places = ops.emit_many("TopK", [ops.shaped(best, groups, width // groups), ops.constant([count])], 2)
            ids = ops.emit("GatherElements", ops.shaped(ids, groups, width // groups), places, axis=2)
        total = ops.emit("ReduceSum", logits, ops.constant([1]))
        return ops.emit("Concat", ops.shaped(best, count), ops.shaped(ids, count), total, axis=1)

    def _input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> Tensor:
        self._inputs.append(ir.val(name, dtype, list(shape)))
        return self._ops.handle(self._inputs[-1])

    def _finish(self, outputs: dict[str, tuple[Tensor, ir.DataType]]) -> str:
        ops, values = self._ops, []
        for name, (handle, dtype) in outputs.items():
            values.append(value := ops.values[handle])
            value.name, value.dtype = name, dtype
        opsets, constants = {"": OPSET, "com.microsoft": 1}, list(ops.initializers.values())
        graph = ir.Graph(
            self._inputs, values, nodes=ops.nodes, initializers=constants, opset_imports=opsets, name="gpu"
        )
        return encode(ir.Model(graph, ir_version=IR_VERSION))


def _groups_for(width: int) -> int:
    """The fewest, as a power of two."""
    return 1 << ((width - 1) // _WIDEST_GROUP).bit_length()
