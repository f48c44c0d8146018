"""The inputs by which a decoder takes images. Each has a default, so a host that knows only text can leave them out."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qwen_export.model.config import Config
from qwen_runtime.format.contract import IMAGE_PLACES, IMAGE_ROWS, POSITION_OFFSETS

NAMES = (POSITION_OFFSETS, IMAGE_ROWS, IMAGE_PLACES)  # in the order of Images


def declare_image_inputs(graph: ir.Graph, config: Config) -> None:
    assert config.vision is not None
    width = config.vision.levels * config.hidden_size
    forms: dict[str, tuple[list[str | int], NDArray[Any]]] = {
        POSITION_OFFSETS: (["offset_tokens", 3], np.zeros((1, 3), np.int64)),
        IMAGE_ROWS: (["image_tokens", width], np.zeros((0, width), np.float32)),
        IMAGE_PLACES: (["image_tokens"], np.zeros(0, np.int64)),
    }
    for value in graph.inputs:
        if value.name in forms:
            shape, default = forms[value.name]
            value.const_value = ir.tensor(default, name=value.name)
            value.shape, value.dtype = ir.Shape(shape), value.const_value.dtype
            graph.register_initializer(value)
