"""The vision tower's graph, which is carried in the metadata and reads the same data file."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from qwen_export.model.config import Config
from qwen_export.model.tower import Tower
from qwen_export.recipe import Recipe
from qwen_export.write.datafile import Stored
from qwen_export.write.graph import StandIns, graph_ops, trace_graph
from qwen_export.write.native_graph import encode
from qwen_runtime.format.contract import IMAGE_ROWS, PIXELS, TOWER_DATA


def tower_entries(config: Config, recipe: Recipe, stored: Mapping[str, Mapping[str, Stored]]) -> dict[str, Any]:
    """Under their names in the metadata."""
    assert config.vision is not None
    vision, side = config.vision, config.vision.patch * config.vision.merge
    tower = Tower(vision, graph_ops(config, recipe))
    with FakeTensorMode():
        module = _Tower(tower, {name: stage for name, stage in stored.items() if name.startswith("vision.")})
    example, free = torch.zeros(5, side, 7, side, 3, dtype=torch.uint8), torch.export.Dim.DYNAMIC
    model = trace_graph(module, (example,), ({0: free, 2: free},), [PIXELS], [IMAGE_ROWS], TOWER_DATA)
    model.graph.inputs[0].shape = ir.Shape(["rows", side, "columns", side, 3])
    model.graph.outputs[0].shape = ir.Shape(["image_tokens", vision.levels * config.hidden_size])
    sizes = {
        "pad_id": vision.pad_id,
        "token_side": side,
        "min_pixels": vision.min_pixels,
        "max_pixels": vision.max_pixels,
    }
    return {"vision": sizes, "tower_graph": encode(model)}


class _Tower(StandIns):
    def __init__(self, tower: Tower, stored: Mapping[str, Mapping[str, Stored]]) -> None:
        super().__init__(stored)
        self._tower = tower

    def forward(self, pixels: Tensor) -> Tensor:
        return self._tower.forward(self.weights().__getitem__, pixels)
