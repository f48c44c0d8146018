"""The file's own graph: the decoder, with the signature that hosts see."""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from qwen_export.model.attention import Cache
from qwen_export.model.config import Config
from qwen_export.model.ops.base import Images, State, blank_past
from qwen_export.model.ops.portable import PortableOps
from qwen_export.model.qwen import Qwen
from qwen_export.recipe import Recipe
from qwen_export.write import image_inputs
from qwen_export.write.datafile import Stored
from qwen_export.write.graph import StandIns, graph_ops, trace_graph
from qwen_export.write.mask_check import name_the_failure, unless_padded
from qwen_runtime.format import contract


def build_graph(config: Config, recipe: Recipe, stored: Mapping[str, Mapping[str, Stored]], location: str) -> ir.Model:
    qwen = Qwen(config, graph_ops(config, recipe))
    with FakeTensorMode():
        module = _Decoder(qwen, stored)
    # Example sizes are distinct and above 1, or torch would freeze them into the graph.
    batch, new, cached, seen = 2, 3, 5, 4
    pasts = [blank_past(config, layer, batch, cached, recipe.dtype) for layer in range(config.layers)]
    past, recurrent = [part for pair in pasts for part in pair], config.delta_net.layers if config.delta_net else ()
    ids, mask = (torch.ones(batch, length, dtype=torch.int64) for length in (new, cached + new))
    rows, new_dim, total_dim, past_dim = (torch.export.Dim(name) for name in ("batch", "new", "total", "past"))
    dims = [{0: rows} if isinstance(pair, State) else {0: rows, 2: past_dim} for pair in pasts for _ in pair]
    past_dims = dims if recipe.graph == "portable" else [None] * len(dims)
    inputs = [contract.INPUT_IDS, contract.ATTENTION_MASK, contract.LOGITS_TO_KEEP]
    inputs += contract.past_names(config.layers, recurrent)
    images, image_dims = [], []
    if config.vision:
        width, seen_dim = config.vision.levels * config.hidden_size, torch.export.Dim("seen")
        images = [torch.zeros(batch * new, 3, dtype=torch.int64), torch.zeros(seen, width), torch.arange(seen)]
        image_dims = [{0: torch.export.Dim("offsets")}, {0: seen_dim}, {0: seen_dim}]
        inputs += image_inputs.NAMES
    model = trace_graph(
        module,
        (ids, mask, torch.tensor(1), past, images),
        ({0: rows, 1: new_dim}, {0: rows, 1: total_dim}, None, past_dims, image_dims),
        inputs,
        [contract.LOGITS, *contract.present_names(config.layers, recurrent)],
        location,
    )
    _declare_interface(model.graph, config)
    name_the_failure(model.graph)
    return model


class _Decoder(StandIns):
    def __init__(self, qwen: Qwen, stored: Mapping[str, Mapping[str, Stored]]) -> None:
        super().__init__(stored)
        self._qwen = qwen

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, keep: Tensor, past: list[Tensor], images: list[Tensor]
    ) -> list[Tensor]:
        weights, config, ops = self.weights(), self._qwen.config, self._qwen.ops
        caches = [(State if config.delta_net_at(n) else Cache)(*past[2 * n : 2 * n + 2]) for n in range(config.layers)]
        if images:
            place = ops.place_with_images(input_ids, attention_mask, keep, Images(*images))
        else:
            place = ops.place(input_ids, attention_mask, keep, weights.get("rope"))
        logits, present = self._qwen.forward(weights, input_ids, place, caches)
        assert isinstance(ops, PortableOps)
        logits = unless_padded(logits, ops, input_ids, attention_mask, place)
        return [logits, *(part for cache in present for part in cache)]


def _declare_interface(graph: ir.Graph, config: Config) -> None:
    ids, mask, _, *past = graph.inputs[: 3 + 2 * config.layers]
    logits, *present = graph.outputs
    ids.shape = ir.Shape(["batch_size", "sequence_length"])
    mask.shape = ir.Shape(["batch_size", "total_sequence_length"])
    logits.shape = ir.Shape(["batch_size", "kept_length", config.output_size])
    for values, length in ((past, "past_sequence_length"), (present, "present_sequence_length")):
        for index, value in enumerate(values):
            net = config.delta_net_at(index // 2)
            shape = net.state_shapes[index % 2] if net else (config.kv_heads, length, config.head_dim)
            value.shape = ir.Shape(["batch_size", *shape])
    if config.vision:
        image_inputs.declare_image_inputs(graph, config)
