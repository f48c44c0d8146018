"""A tower with trained weights, whose outliers random ones lack."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from checkpoints import export
from qwen_export.quantize.rotation import turn
from qwen_runtime import Model
from seeing import make_trained_tower_checkpoint, oracle, picture, processed


def test_at_int8_its_rows_stay_close_with_no_flag(tmp_path):
    try:
        released = hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(str(error))
    source = make_trained_tower_checkpoint(tmp_path / "source", released)
    path = export(source, tmp_path / "out.onnx", "--precision", "int8", "--images")
    assert path.with_name("out.onnx.data").stat().st_size < 300e6  # in floats, the tower has 390 MB
    page = Image.new("RGB", (448, 320), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), "Invoice 2041\nTotal due: 118.50\n" * 5, "black", font_size=20)
    for image in (page, picture(384, 512), Image.radial_gradient("L").convert("RGB")):
        inputs = processed(source, [image])
        with torch.no_grad():
            expected = oracle(source).model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        for kernels in ("native", "stock"):
            rows = Model(path, kernels=kernels)._loaded.viewer.tower.run(np.asarray(image))
            print(error := np.linalg.norm(rows - turn(expected).numpy()) / np.linalg.norm(expected))
            assert error < 0.12
