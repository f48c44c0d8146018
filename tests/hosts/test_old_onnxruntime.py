"""Experts, hybrids and images on the oldest ONNX Runtime that the file's contract promises other hosts.

Our own runtime stands in for such a host, and is told that the version is one that it takes.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints import export, make_checkpoint, some_ids
from qwen_runtime import Model
from seeing import picture, user

OLDEST = Path(__file__).parents[2] / "build/ort-oldest"
IDS = some_ids(20)
NEAREST = "--precision int4 --no-calibration"
ROUNDED_ACTIVATIONS = 0.03  # the versions differ in which products round them; misread experts are off by 0.6
SCRIPT = f"""
import os, sys, numpy
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
assert onnxruntime.__version__ == "1.24.3"
onnxruntime.__version__ = "1.31.0"
import qwen_runtime
numpy.save(sys.argv[2], qwen_runtime.Model(sys.argv[1], kernels=sys.argv[3]).logits({IDS}))
"""


def run_on_oldest(path, kernels, script=SCRIPT):
    command = [sys.executable, "-c", script, path, path.with_suffix(".npy"), kernels]
    search = os.pathsep.join([str(OLDEST), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | {"PYTHONPATH": search})


def assert_right(path, kernels, limit):
    done = run_on_oldest(path, kernels)
    assert done.returncode == 0, done.stderr
    expected = Model(path, kernels=kernels).logits(IDS)
    assert np.linalg.norm(np.load(path.with_suffix(".npy")) - expected) < limit * np.linalg.norm(expected)


def mixture(folder, expert_size, flags):
    """Its hidden size is 64. Every expert is chosen, so that no difference in rounding can swap one for another."""
    source = make_checkpoint(folder / "source", "qwen3_moe", moe_intermediate_size=expert_size, num_experts_per_tok=6)
    return export(source, folder / "out.onnx", *flags.split())


@pytest.mark.parametrize(("expert_size", "flags"), [(32, NEAREST), (64, "--precision int8"), (128, NEAREST)])
def test_experts_as_narrow_as_a_block(tmp_path, expert_size, flags):
    assert_right(mixture(tmp_path, expert_size, flags), "stock", ROUNDED_ACTIVATIONS)


def test_a_hybrid(export_of):
    fused = export_of("qwen3_5", "--precision", "int8")
    assert_right(fused, "auto", 1e-5)
    assert_right(export_of("qwen3_5", "--graph", "portable"), "stock", 1e-5)


@pytest.mark.parametrize("kernels", ["stock", "native"])
def test_images(seeing_export, tmp_path, kernels):
    picture(70, 200).save(file := tmp_path / "picture.png")
    path, question = seeing_export("qwen3_vl", "--precision", "int8"), [user({"url": str(file)}, "What is it?")]
    done = run_on_oldest(path, kernels, SCRIPT.replace(f"logits({IDS})", f"score({question}, [{IDS}])"))
    assert done.returncode == 0, done.stderr
    assert np.load(path.with_suffix(".npy")) == pytest.approx(Model(path, kernels=kernels).score(question, [IDS]), 0.01)
