"""The parity gate passes good files, and fails bad ones by the layer."""

import dataclasses

import pytest

from checkpoints import export
from qwen_export.cli import main
from qwen_export.model.ops.fused import FusedOps
from qwen_export.write import datafile
from qwen_export.write.datafile import DataWriter
from qwen_runtime.format.modelfile import read_metadata


def spoil_weight(monkeypatch, key, spoil):
    add = DataWriter.add

    def spoiled_add(self, stage):
        if stage.layer == 1:
            weights = {name: spoil(value) if name == key else value for name, value in stage.weights.items()}
            stage = dataclasses.replace(stage, weights={k: v for k, v in weights.items() if v is not None})
        add(self, stage)

    monkeypatch.setattr(DataWriter, "add", spoiled_add)


def transposed_matrix(monkeypatch):
    spoil_weight(monkeypatch, "out", lambda matrix: matrix.T)


def dropped_bias(monkeypatch):
    spoil_weight(monkeypatch, "qkv_bias", lambda bias: None)


def backward_rope(monkeypatch):
    begin = FusedOps.begin

    def backward(*arguments):
        step = begin(*arguments)
        return step._replace(sin=-step.sin)

    monkeypatch.setattr(FusedOps, "begin", backward)


def swapped_nibbles(monkeypatch):
    pack = datafile.pack
    monkeypatch.setattr(datafile, "pack", lambda c, bits: pack(c, bits) if bits == 8 else _swap(pack(c, bits)))


def _swap(packed):
    return (packed >> 4) | (packed << 4)


@pytest.mark.parametrize(
    ("fault", "precision", "layer"),
    [
        (transposed_matrix, "fp32", 1),
        (dropped_bias, "fp32", 1),
        (dropped_bias, "int8", 1),
        (backward_rope, "fp32", 0),
        (swapped_nibbles, "int4", 0),
    ],
)
def test_a_fault_is_caught_and_nothing_is_published(
    checkpoint_of, tmp_path, monkeypatch, capsys, fault, precision, layer
):
    fault(monkeypatch)
    assert main([str(checkpoint_of("qwen2")), str(tmp_path / "out.onnx"), "--precision", precision]) == 1
    assert f"layer {layer} is the first to diverge" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_figures_are_printed_and_stored(checkpoint, tmp_path, capsys):
    figures = read_metadata(export(checkpoint, tmp_path / "out.onnx", "--precision", "int8", "-v")).verification
    assert figures["passed"]
    assert figures["exact_error"] < 1e-5
    assert 0 < figures["kl"] < 0.01
    output = capsys.readouterr()
    assert output.out == ""
    for words in ("layer 0", "layer 1", "the head", "verified on", f"KL {figures['kl']:.3g}"):
        assert words in output.err


def test_no_verify_stores_no_figures(export_of):
    assert read_metadata(export_of("qwen3", "--no-verify")).verification == {}
