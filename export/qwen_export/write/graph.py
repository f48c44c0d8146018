"""Export the torch definition without weights, then tidy the graph with a few named passes."""

import logging
import warnings
from collections.abc import Mapping

import onnx.parser
import onnx_ir as ir
import torch
import torch.fx.config
from onnx_ir.passes import common
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from qwen_export.model.attention import Cache
from qwen_export.model.config import Config
from qwen_export.model.ops.base import State, blank_past
from qwen_export.model.ops.fused import FusedOps
from qwen_export.model.ops.portable import SCAN_BODY, PortableOps
from qwen_export.model.qwen import Qwen
from qwen_export.recipe import Recipe
from qwen_export.write.datafile import ONNX_TYPES, Extent, Stored, as_weight
from qwen_runtime.format import contract

OPSET = 21
IR_VERSION = 10
_TORCH_TYPES = {onnx: dtype for dtype, onnx in ONNX_TYPES.items()} | {ir.DataType.UINT4: torch.uint8}


def build_graph(config: Config, recipe: Recipe, stored: Mapping[str, Mapping[str, Stored]], location: str) -> ir.Model:
    """The graph over the weights that are already in the data file at `location`."""
    ops = (FusedOps if recipe.graph == "fused" else PortableOps)(config, recipe.dtype)
    with FakeTensorMode():
        module = _Exportable(Qwen(config, ops), stored)
    model = _export(module, config, recipe)
    _attach_weights(model.graph, module.extents, location)
    _apply_labels(model.graph)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _merge_small_constants(model.graph)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    _drop_unread_statistics(model.graph)
    _forget_torch(model)
    _attach_scan_bodies(model.graph)
    _declare_interface(model.graph, config)
    return model


def point_at(model: ir.Model, location: str) -> None:
    """Make the graph read its weights from another path, relative to the graph's file."""
    for value in model.graph.initializers.values():
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                location, old.offset, old.length, old.dtype, shape=old.shape, name=str(value.name)
            )


class _Exportable(torch.nn.Module):
    """The definition with the file's signature, and an empty stand-in for each stored tensor."""

    def __init__(self, qwen: Qwen, stored: Mapping[str, Mapping[str, Stored]]) -> None:
        super().__init__()
        self._qwen, self._stored = qwen, stored
        self.extents: dict[str, Extent] = {}
        for item in (item for stage in stored.values() for item in stage.values()):
            for extent in [item] if isinstance(item, Extent) else item.extents:
                self.extents[_buffer_name(extent)] = extent
                self.register_buffer(_buffer_name(extent), torch.empty(extent.shape, dtype=_TORCH_TYPES[extent.dtype]))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor, past: list[Tensor]) -> list[Tensor]:
        weights = {
            name: {key: as_weight(item, self._stand_in) for key, item in stage.items()}
            for name, stage in self._stored.items()
        }
        config = self._qwen.config
        caches = [(State if config.delta_net_at(n) else Cache)(*past[2 * n : 2 * n + 2]) for n in range(config.layers)]
        place = self._qwen.ops.place(input_ids, attention_mask, keep, weights.get("rope"))
        logits, present = self._qwen.forward(weights, input_ids, place, caches)
        return [logits, *(part for cache in present for part in cache)]

    def _stand_in(self, extent: Extent) -> Tensor:
        return self.get_buffer(_buffer_name(extent))


def _buffer_name(extent: Extent) -> str:
    return extent.name.replace(".", "_")


def _export(module: _Exportable, config: Config, recipe: Recipe) -> ir.Model:
    # Example sizes are distinct and above 1, or torch would freeze them into the graph.
    batch, new, cached = 2, 3, 5
    pasts = [blank_past(config, layer, batch, cached, recipe.dtype) for layer in range(config.layers)]
    past, recurrent = [part for pair in pasts for part in pair], config.delta_net.layers if config.delta_net else ()
    ids, mask = (torch.ones(batch, length, dtype=torch.int64) for length in (new, cached + new))
    rows, new_dim, total_dim, past_dim = (torch.export.Dim(name) for name in ("batch", "new", "total", "past"))
    dims = [{0: rows} if isinstance(pair, State) else {0: rows, 2: past_dim} for pair in pasts for _ in pair]
    past_dims = dims if recipe.graph == "portable" else [None] * len(dims)
    step_inputs = (contract.INPUT_IDS, contract.ATTENTION_MASK, contract.LOGITS_TO_KEEP)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.fx.config.do_not_emit_stack_traces = True
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            (ids, mask, torch.tensor(1), past),
            input_names=[*step_inputs, *contract.past_names(config.layers, recurrent)],
            output_names=[contract.LOGITS, *contract.present_names(config.layers, recurrent)],
            dynamic_shapes=({0: rows, 1: new_dim}, {0: rows, 1: total_dim}, None, past_dims),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model


def _attach_weights(graph: ir.Graph, extents: Mapping[str, Extent], location: str) -> None:
    for buffer_name, extent in extents.items():
        value = graph.initializers.pop(buffer_name)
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


def _declare_interface(graph: ir.Graph, config: Config) -> None:
    ids, mask, _, *past = graph.inputs
    logits, *present = graph.outputs
    ids.shape = ir.Shape(["batch_size", "sequence_length"])
    mask.shape = ir.Shape(["batch_size", "total_sequence_length"])
    logits.shape = ir.Shape(["batch_size", "kept_length", config.output_size])
    for values, length in ((past, "past_sequence_length"), (present, "present_sequence_length")):
        for index, value in enumerate(values):
            net = config.delta_net_at(index // 2)
            shape = net.state_shapes[index % 2] if net else (config.kv_heads, length, config.head_dim)
            value.shape = ir.Shape(["batch_size", *shape])
