import numpy as np
import onnxruntime
import pytest
import torch

from checkpoints import some_ids
from qwen_export.cli import main
from qwen_export.quantize import packing
from qwen_export.write.compact import REFUSAL
from qwen_runtime import InputError, Model
from qwen_runtime.cli import info
from qwen_runtime.format import modelfile
from qwen_runtime.format.modelfile import read_metadata

INT5 = ("--precision", "int5", "--no-calibration")


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("qwen3", "int4"),  # which has a table of 6 bits, and short scales
        ("qwen3", "int4 --no-calibration"),
        ("qwen3", "int5 --no-calibration"),
        ("qwen3_next", "int6 --no-calibration"),
    ],
)
def test_it_is_smaller_and_gives_the_same_bits(export_of, family, precision):
    flags = ("--precision", *precision.split())
    ordinary, compact = export_of(family, *flags), export_of(family, *flags, "--compact")
    ids = some_ids(70)
    np.testing.assert_array_equal(Model(compact).logits(ids), Model(ordinary).logits(ids))
    assert read_metadata(compact).verification == read_metadata(ordinary).verification
    assert read_metadata(compact).data_bytes < read_metadata(ordinary).data_bytes
    assert sorted(path.name for path in compact.parent.iterdir()) == ["out.onnx", "out.onnx.data"]
    assert info.main([str(compact), "--verify"]) == 0


def test_all_but_the_native_kernels_refuse_it_by_name(export_of, monkeypatch):
    path = export_of("qwen3", "--precision", "int4", "--compact")
    with pytest.raises(InputError, match="a compact file can run only on the native kernels, but stock"):
        Model(path, kernels="stock")
    with pytest.raises(Exception, match=REFUSAL):
        onnxruntime.InferenceSession(str(path))
    monkeypatch.setattr(modelfile, "FORMAT_VERSION", 4)
    with pytest.raises(InputError, match="format version 5 is newer"):
        Model(path)


def test_the_gate_refuses_codes_that_were_packed_wrongly(checkpoint, tmp_path, monkeypatch, capsys):
    pack = packing._pack_eights
    monkeypatch.setattr(packing, "_pack_eights", lambda codes, bits: pack(torch.roll(codes, 1, -1), bits))
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *INT5, "--compact"]) == 1
    assert "layer 0 is the first at which the compact file differs" in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("flags", [("--precision", "fp16"), (*INT5, "--single-file"), (*INT5, "--graph", "portable")])
def test_it_needs_a_file_for_the_native_kernels(checkpoint, tmp_path, capsys, flags):
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *flags, "--compact"]) == 1
    assert "--compact" in capsys.readouterr().err
