"""The graph for the native kernels: the same definition over the same weights, carried in the file's metadata."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from torch import Tensor

from qwen_export.model import mtp
from qwen_export.model.config import Config
from qwen_export.model.ops.base import Images, Past
from qwen_export.model.ops.native import NativeOps, PagePool, StatePool
from qwen_export.model.qwen import Qwen
from qwen_export.recipe import Recipe
from qwen_export.write import image_inputs
from qwen_export.write.datafile import Extent, Stored, as_weight
from qwen_export.write.graph import IR_VERSION, OPSET
from qwen_runtime.format import contract
from qwen_runtime.format.contract import Task

_LARGEST_HEAD = 512

AllStored = Mapping[str, Mapping[str, Stored]]
OffsetOf = Callable[[Extent], int]


def why_stock_only(config: Config, recipe: Recipe) -> str:
    """Empty if the native kernels can run this export."""
    if "native" not in recipe.carried_graphs:
        return "they run exports for the CPU with the fused graph, in fp32 or an integer --precision"
    net, experts = config.delta_net, config.experts
    widths = [config.hidden_size, *([net.key_dim, net.value_dim] if net else [])]
    widths += [experts.size, experts.shared_size] if experts else []
    widths += [] if experts and len(experts.layers) == config.layers else [config.intermediate_size]
    if any(width % 16 for width in widths) or (experts and config.hidden_size % 32):
        return "they need a model whose widths are multiples of 16, and with experts a hidden size that is one of 32"
    return f"they take heads of up to {_LARGEST_HEAD} channels" if config.head_dim > _LARGEST_HEAD else ""


def native_entries(config: Config, recipe: Recipe, stored: AllStored, offset_of: OffsetOf) -> dict[str, Any]:
    return {} if why_stock_only(config, recipe) else {"native_graph": _Recording(config, stored, offset_of).model()}


def mtp_entries(config: Config, _: Recipe, stored: AllStored, offset_of: OffsetOf) -> dict[str, Any]:
    cut = {name: _drafted_rows(table) for name, table in stored["head"].items() if name.endswith("table")}
    return {
        "mtp_model_graph": _Recording(config, stored, offset_of).model_with_hidden(),
        "mtp_head_graph": _Recording(mtp.head_config(config), {**stored, "head": cut}, offset_of).mtp_head(),
    }


def _drafted_rows(table: Stored) -> Stored:
    rows, columns = table.shape
    return replace(table, shape=(min(rows, mtp.DRAFTED_IDS), columns))


class _Recording:
    def __init__(self, config: Config, stored: AllStored, offset_of: OffsetOf) -> None:
        ops = self._ops = NativeOps(config)
        self._qwen, types = Qwen(config, ops), ir.DataType

        def stand_in(extent: Extent) -> Tensor:
            return ops.offsets.add(extent.stand_in("meta"), offset_of(extent), extent.holding)

        self._weights = {
            name: {key: as_weight(item, stand_in) for key, item in stage.items()} for name, stage in stored.items()
        }
        self._ids = ops.input(contract.INPUT_IDS, types.INT64, ["tokens"])
        spans = ops.input(contract.SPANS, types.INT32, ["spans", 4])
        images = (
            Images(*(ops.input(name, types.UNDEFINED, []) for name in image_inputs.NAMES)) if config.vision else None
        )
        self._place = ops.paged_place(spans, images)
        pages = PagePool(
            ops.input(contract.PAGE_TABLE, types.INT32, ["entries"]),
            ops.input(contract.CACHE, types.UINT8, ["pages", "page_bytes"]),
        )
        self._past: list[Past] = [pages] * config.layers
        if config.delta_net:
            states = StatePool(
                ops.input(contract.STATE_TABLE, types.INT32, ["spans", 2]),
                ops.input(contract.STATES, types.FLOAT, ["states", "state_floats"]),
            )
            self._past = [states if config.delta_net_at(layer) else pages for layer in range(config.layers)]

    def model(self) -> str:
        self._qwen.forward(self._weights, self._ids, self._place, self._past)
        return self._finish()

    def model_with_hidden(self) -> str:
        stream, _ = self._qwen.layers(self._weights, self._ids, self._place, self._past, trim=False)
        head = self._weights["head"]
        hidden = self._qwen.head_input(head, stream)
        self._ops.logits(self._ops.keep_last(hidden, self._place), head["table"], head.get("coarse_table"))
        return self._finish(hidden)

    def mtp_head(self) -> str:
        given = self._ops.input(contract.HIDDEN, ir.DataType.FLOAT, ["tokens", self._ops.config.hidden_size])
        hidden, _ = mtp.next_hidden(self._qwen, self._weights, self._ids, given, self._place, self._past[0])
        head = self._weights["head"]
        self._ops.logits(hidden, head["table"], head.get("coarse_table"))
        return self._finish(hidden)

    def _finish(self, hidden: Tensor | None = None) -> str:
        ops = self._ops
        last = ops.nodes[-1].outputs[: None if ops.config.task == Task.GENERATE else 1]
        outputs = dict(zip(contract.NATIVE_OUTPUTS, last, strict=False))
        outputs |= {} if hidden is None else {contract.NEXT_HIDDEN: ops.value_of(hidden)}
        for name, value in outputs.items():
            value.name, value.dtype = name, ir.DataType.INT32 if name == contract.SHORTLIST_IDS else ir.DataType.FLOAT
        opsets = {"": OPSET, contract.NATIVE_DOMAIN: 1}
        graph = ir.Graph(ops.inputs, list(outputs.values()), nodes=ops.nodes, opset_imports=opsets, name="native")
        if ops.config.vision:
            image_inputs.declare_image_inputs(graph, ops.config)
        return encode(ir.Model(graph, ir_version=IR_VERSION))


def encode(model: ir.Model) -> str:
    return base64.b64encode(ir.to_proto(model).SerializeToString(deterministic=True)).decode()
