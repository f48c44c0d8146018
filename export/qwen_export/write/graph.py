"""Export a torch definition without weights, then tidy the graph with a few named passes."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import onnx.parser
import onnx_ir as ir
import torch
import torch.fx.config
from onnx_ir.passes import common

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Weights
from qwen_export.model.ops.fused import FusedOps
from qwen_export.model.ops.portable import SCAN_BODY, PortableOps
from qwen_export.recipe import Recipe
from qwen_export.write.datafile import Extent, Stored, as_weight

OPSET = 21
IR_VERSION = 10


class StandIns(torch.nn.Module):
    """A module with an empty stand-in for each stored tensor. Make it under FakeTensorMode."""

    def __init__(self, stored: Mapping[str, Mapping[str, Stored]]) -> None:
        super().__init__()
        self._stored = stored
        self.extents: dict[str, Extent] = {}
        for item in (item for stage in stored.values() for item in stage.values()):
            for extent in [item] if isinstance(item, Extent) else item.extents:
                self.extents[_buffer_name(extent)] = extent
                self.register_buffer(_buffer_name(extent), extent.stand_in())

    def weights(self) -> dict[str, Weights]:
        return {
            name: {
                key: as_weight(item, lambda extent: self.get_buffer(_buffer_name(extent)))
                for key, item in stage.items()
            }
            for name, stage in self._stored.items()
        }


def graph_ops(config: Config, recipe: Recipe) -> PortableOps:
    return (FusedOps if recipe.graph == "fused" else PortableOps)(config, recipe.dtype)


def trace_graph(
    module: StandIns,
    examples: tuple[Any, ...],
    dims: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    location: str,
) -> ir.Model:
    """The graph over the weights that are already in the data file at `location`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.fx.config.do_not_emit_stack_traces = True
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=dims,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    _attach_weights(model.graph, module.extents, location)
    _apply_labels(model.graph)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _merge_small_constants(model.graph)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    _drop_unread_statistics(model.graph)
    _forget_torch(model)
    _attach_scan_bodies(model.graph)
    return model


def point_at(model: ir.Model, location: str) -> None:
    """Make the graph read its weights from another path, relative to the graph's file."""
    for value in model.graph.initializers.values():
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                location, old.offset, old.length, old.dtype, shape=old.shape, name=str(value.name)
            )


def _buffer_name(extent: Extent) -> str:
    return extent.name.replace(".", "_")


def _attach_weights(graph: ir.Graph, extents: Mapping[str, Extent], location: str) -> None:
    for buffer_name, extent in extents.items():
        if (value := graph.initializers.pop(buffer_name, None)) is None:  # a native operator reads it by its offset
            continue
        shape = ir.Shape(extent.shape)
        value.const_value = ir.ExternalTensor(
            location, extent.offset, extent.length, extent.dtype, shape=shape, name=extent.name
        )
        value.name, value.dtype, value.shape = extent.name, extent.dtype, shape
        graph.register_initializer(value)


def _apply_labels(graph: ir.Graph) -> None:
    for node in list(graph):
        if (label := node.metadata_props.get("label")) and (value := node.inputs[0]) is not None:
            value.name = label
            node.outputs[0].replace_all_uses_with(value)
            graph.remove(node, safe=True)


def _merge_small_constants(graph: ir.Graph) -> None:
    """Equal constants become one, so that the nodes which read them can merge too. Weights are never read."""
    first: dict[tuple[object, ...], ir.Value] = {}
    for value in list(graph.initializers.values()):
        if (tensor := value.const_value) is not None and not isinstance(tensor, ir.ExternalTensor):
            kept = first.setdefault((tensor.dtype, tuple(tensor.shape), tensor.tobytes()), value)
            if kept is not value:
                value.replace_all_uses_with(kept)


def _drop_unread_statistics(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "SkipSimplifiedLayerNormalization":
            node.outputs[1].name = node.outputs[2].name = ""


def _forget_torch(model: ir.Model) -> None:
    """Drop stack traces, which hold local paths, and torch's shapes, which the operators do not keep true."""
    model.producer_name, model.producer_version, model.ir_version = "qwen-onnx", None, IR_VERSION
    graph = model.graph
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    holders: list[ir.Model | ir.Graph | ir.Node | ir.Value] = [model, graph, *graph, *values]
    for holder in holders:
        holder.metadata_props.clear()
    for node in graph:
        node.doc_string = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None


def _attach_scan_bodies(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "Scan":
            body = ir.serde.deserialize_graph(onnx.parser.parse_graph(SCAN_BODY))
            for value in (*body.inputs, *body.outputs):
                value.shape = ir.Shape([None] * 4)
            for value in (*body.inputs, *(output for inner in body for output in inner.outputs)):
                value.name = f"{node.name}.{value.name}"
            node.attributes["body"] = ir.AttrGraph("body", body)
