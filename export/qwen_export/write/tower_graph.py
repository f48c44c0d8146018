"""The vision tower's graph, which is carried in the metadata and reads the same data file."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from qwen_export.model.config import Config
from qwen_export.model.ops.mixed import MixedOps
from qwen_export.model.tower import Tower
from qwen_export.recipe import Recipe
from qwen_export.write.graph import StandIns, graph_ops, trace_graph
from qwen_export.write.native_graph import AllStored, OffsetOf, encode, why_stock_only
from qwen_runtime.format.contract import IMAGE_ROWS, PIXELS, TOWER_DATA, WEIGHTS


def tower_entries(config: Config, recipe: Recipe, stored: AllStored, _: OffsetOf) -> dict[str, Any]:
    """Under their names in the metadata."""
    assert config.vision is not None
    vision, own = config.vision, {name: stage for name, stage in stored.items() if name.startswith("vision.")}
    sizes = {"pad_id": vision.pad_id, "token_side": vision.patch * vision.merge}
    sizes |= {"min_pixels": vision.min_pixels, "max_pixels": vision.max_pixels}
    entries = {"vision": sizes, "tower_graph": _graph(Tower(vision, graph_ops(config, recipe)), own)}
    if not why_stock_only(config, recipe):
        entries["native_tower_graph"] = _graph(Tower(vision, MixedOps(config, recipe.exact)), own)
    return entries


def _graph(tower: Tower, stored: AllStored) -> str:
    vision, side, free = tower.vision, tower.vision.patch * tower.vision.merge, torch.export.Dim.DYNAMIC
    with FakeTensorMode():
        module = _Tower(tower, stored)
    file = [torch.zeros(9, dtype=torch.uint8)] if isinstance(tower.ops, MixedOps) else []
    examples, dims = (
        (torch.zeros(5, side, 7, side, 3, dtype=torch.uint8), file),
        ({0: free, 2: free}, [None] * len(file)),
    )
    model = trace_graph(module, examples, dims, [PIXELS, WEIGHTS] if file else [PIXELS], [IMAGE_ROWS], TOWER_DATA)
    for value, shape in zip(model.graph.inputs, [("rows", side, "columns", side, 3), ("bytes",)], strict=False):
        value.shape = ir.Shape(shape)
    model.graph.outputs[0].shape = ir.Shape(["image_tokens", vision.levels * tower.ops.config.hidden_size])
    return encode(model)


class _Tower(StandIns):
    def __init__(self, tower: Tower, stored: AllStored) -> None:
        super().__init__(stored)
        self._tower = tower

    def forward(self, pixels: Tensor, file: list[Tensor]) -> Tensor:
        if isinstance(ops := self._tower.ops, MixedOps):
            [ops.file] = file
            for name, extent in self.extents.items():
                ops.offsets.add(self.get_buffer(name), extent.offset, extent.holding)
        return self._tower.forward(self.weights().__getitem__, pixels)
