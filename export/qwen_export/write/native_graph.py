"""The graph for the native kernels: the same definition over the same weights, carried in the file's metadata."""

import base64
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Past
from qwen_export.model.ops.native import NativeOps, PagePool, StatePool
from qwen_export.model.qwen import Qwen
from qwen_export.recipe import Recipe
from qwen_export.write.datafile import Extent, Stored, as_weight
from qwen_export.write.graph import IR_VERSION, OPSET
from qwen_runtime.format import contract
from qwen_runtime.format.contract import Task

_LARGEST_HEAD = 512


def why_stock_only(config: Config, recipe: Recipe) -> str:
    """Empty if the native kernels can run this export."""
    if not recipe.int8_activations:
        return "they run exports made with an integer --precision, for the CPU, with the fused graph"
    net, experts = config.delta_net, config.experts
    widths = [config.hidden_size, *([net.key_dim, net.value_dim] if net else [])]
    widths += [experts.size, experts.shared_size] if experts else []
    widths += [] if experts and len(experts.layers) == config.layers else [config.intermediate_size]
    if any(width % 16 for width in widths) or (experts and config.hidden_size % 32):
        return "they need a model whose widths are multiples of 16, and with experts a hidden size that is one of 32"
    return f"they take heads of up to {_LARGEST_HEAD} channels" if config.head_dim > _LARGEST_HEAD else ""


def build_native_graph(
    config: Config, stored: Mapping[str, Mapping[str, Stored]], offset_of: Callable[[Extent], int]
) -> str:
    ops, types = NativeOps(config), ir.DataType
    weights = {
        name: {key: as_weight(item, lambda extent: ops.stored_at(offset_of(extent))) for key, item in stage.items()}
        for name, stage in stored.items()
    }
    ids = ops.input(contract.INPUT_IDS, types.INT64, ["tokens"])
    place = ops.paged_place(ops.input(contract.SPANS, types.INT32, ["spans", 4]))
    pages = PagePool(
        ops.input(contract.PAGE_TABLE, types.INT32, ["entries"]),
        ops.input(contract.CACHE, types.UINT8, ["pages", "page_bytes"]),
    )
    past: list[Past] = [pages] * config.layers
    if config.delta_net:
        states = StatePool(
            ops.input(contract.STATE_TABLE, types.INT32, ["spans", 2]),
            ops.input(contract.STATES, types.FLOAT, ["states", "state_floats"]),
        )
        past = [states if config.delta_net_at(layer) else pages for layer in range(config.layers)]
    Qwen(config, ops).forward(weights, ids, place, past)

    outputs = ops.nodes[-1].outputs[: None if config.task == Task.GENERATE else 1]
    for value, name in zip(outputs, contract.NATIVE_OUTPUTS, strict=False):
        value.name, value.dtype = name, types.INT32 if name == contract.SHORTLIST_IDS else types.FLOAT
    opsets = {"": OPSET, contract.NATIVE_DOMAIN: 1}
    graph = ir.Graph(ops.inputs, outputs, nodes=ops.nodes, opset_imports=opsets, name="native")
    return encode(ir.Model(graph, ir_version=IR_VERSION))


def encode(model: ir.Model) -> str:
    return base64.b64encode(ir.to_proto(model).SerializeToString(deterministic=True)).decode()
