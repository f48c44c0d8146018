"""export-onnx's threads and adapters."""

import onnxruntime
import pytest
import torch

from checkpoints import export
from qwen_export.cli import main
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.system.machine import usable_cores


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_threads_limit_torch_and_every_session(checkpoint, tmp_path, monkeypatch):
    seen, opened, cores = [], onnxruntime.InferenceSession.__init__, usable_cores()

    def spy(self, model, options, *rest, **named):
        seen.append((options.intra_op_num_threads, torch.get_num_threads()))
        opened(self, model, options, *rest, **named)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", spy)
    monkeypatch.setattr("qwen_export.quantize.samples.LENGTH", 16)
    export(checkpoint, tmp_path / "out.onnx", "--precision", "int5", "--threads", 1)
    assert len(seen) > 3 and set(seen) == {(1, 1)}
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("variable", "flags", "threads"),
    [("1", [], 1), ("2,1", [], 2), ("64", [], 4), ("", [], 4), ("0", [], 4), ("1", ["--threads", "3"], 3)],
)
def test_omp_num_threads_is_a_limit_that_the_flag_overrides(monkeypatch, variable, flags, threads):
    seen = []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("qwen_export.cli.export.usable_cores", lambda: 4)
    monkeypatch.setattr("qwen_export.export.export", lambda *_: seen.append((torch.get_num_threads(), usable_cores())))
    assert main(["source", "out.onnx", *flags]) == 0
    assert seen == [(threads, threads)]


def test_yarn_lengthens_the_context(checkpoint, tmp_path):
    out = export(checkpoint, tmp_path / "out.onnx", "--yarn", "2.5")
    assert read_metadata(out).max_positions == 2.5 * 2048


@pytest.mark.parametrize("factor", ["1", "0", "-2", "nan", "inf"])
def test_a_bad_yarn_factor_is_refused(capsys, factor):
    assert main(["absent", "out.onnx", "--yarn", factor]) == 2
    assert "--yarn must be above 1" in capsys.readouterr().err


def test_a_second_adapter_is_refused(capsys):
    assert main(["source", "out.onnx", "--adapter", "a", "--adapter", "b"]) == 2
    assert "--adapter takes one adapter" in capsys.readouterr().err
