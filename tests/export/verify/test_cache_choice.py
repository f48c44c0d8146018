"""The gate keeps attention in 16 bits through outliers of 100x, and gives a model that needs it floats."""

import numpy as np
import pytest

from checkpoints import SHAPE, edit_tensors, export, make_checkpoint, some_ids, transformers_logits
from qwen_runtime import Model

HALF_HEAD = SHAPE["head_dim"] // 2


@pytest.mark.parametrize(("outlier", "cache_type"), [(100, "fp16"), (3e4, "fp32")])
def test_key_biases_get_the_arithmetic_that_they_need(tmp_path, outlier, cache_type):
    def plant(tensors):
        """In each head's slowest pair of channels, which the queries weigh that much less."""
        for name, tensor in tensors.items():
            if name.endswith("k_proj.bias"):
                tensor[HALF_HEAD - 1 :: HALF_HEAD] += outlier
            elif ".q_proj." in name:
                tensor[HALF_HEAD - 1 :: HALF_HEAD] /= outlier

    folder, ids = make_checkpoint(tmp_path / "in", "qwen2"), some_ids(100)
    edit_tensors(folder, plant)
    model = Model(export(folder, tmp_path / "out.onnx", "--precision", "int8"), kernels="native")
    assert model.info.cache_type == cache_type
    expected = transformers_logits(folder, ids)
    assert np.linalg.norm(model.logits(ids) - expected) < 0.04 * np.linalg.norm(expected)
