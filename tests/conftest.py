import functools
import gc
import hashlib
import inspect
import os
import pickle
import shutil
import sys
import zlib
from pathlib import Path
from unittest.mock import patch

import onnx_ir as ir
import pytest
from filelock import FileLock
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

import qwen_runtime  # noqa: F401  (before onnxruntime, for its telemetry switch)
from checkpoints import edit_json, edit_tensors, export, make_checkpoint
from qwen_export import staging
from qwen_export.read.source import download
from qwen_runtime import InputError, Model
from qwen_runtime.runners.pacing import Pacer
from seeing import make_seeing_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Otherwise a quarter of each export goes to the garbage collector's walks over torch's modules."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def own_chat_history(monkeypatch):
    monkeypatch.setenv("QWEN_ONNX_HISTORY", "")


@pytest.fixture(scope="session", autouse=True)
def one_onnx_registry():
    """torch builds the same table of operators for every graph, which takes a fifth of a tiny export."""
    with patch.object(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))):
        yield


@pytest.fixture(scope="session", autouse=True)
def short_calibration():
    """A tiny model needs less text."""
    with patch("qwen_export.quantize.samples.LENGTH", 48):
        yield


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """For all of xdist's workers, whose folders lie side by side."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(autouse=True)
def trace_each_graph_once(request, monkeypatch, shared_folder):
    """Tracing is most of a tiny export, and reads no weights. A test that may patch the exporter traces its own."""
    build_graph, tower_entries = staging.build_graph, staging.tower_entries

    def once(build, *arguments):
        file = shared_folder / f"traced{hashlib.sha256(repr(arguments).encode()).hexdigest()}"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                file.write_bytes(pickle.dumps(build(*arguments)))
        return pickle.loads(file.read_bytes())

    if "monkeypatch" not in inspect.signature(request.function).parameters:
        monkeypatch.setattr(
            staging, "build_graph", lambda *given: ir.from_proto(once(lambda *a: ir.to_proto(build_graph(*a)), *given))
        )
        monkeypatch.setattr(staging, "tower_entries", lambda *given: once(tower_entries, *given[:3], None))


class SteadyPacer(Pacer):
    def observe(self, seconds, decoding, guesses, prompt_tokens):
        super().observe(1 + (decoding + guesses + prompt_tokens) / 10, decoding, guesses, prompt_tokens)


@pytest.fixture(autouse=True)
def steady_pace(monkeypatch):
    """A step's cost is counted, not timed, so that how busy the machine is cannot change a schedule."""
    monkeypatch.setattr("qwen_runtime.runners.native.runner.Pacer", SteadyPacer)


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def exported_once(shared_folder):
    def run(source_of, family, *flags):
        folder = shared_folder / f"export{zlib.crc32(repr((family, flags)).encode())}"
        with FileLock(folder.with_suffix(".lock")):
            return out if (out := folder / "out.onnx").exists() else export(source_of(family), out, *flags)

    return run


@pytest.fixture(scope="session")
def export_of(exported_once, checkpoint_of):
    return functools.partial(exported_once, checkpoint_of)


@pytest.fixture(scope="session")
def seeing_source(tmp_path_factory):
    return functools.cache(lambda family: make_seeing_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def seeing_export(exported_once, seeing_source):
    return lambda family, *flags: exported_once(seeing_source, family, "--images", *flags)


@pytest.fixture(scope="session")
def tiny(export_of):
    return export_of("qwen3")


@pytest.fixture(scope="session")
def reranker_source(tmp_path_factory):
    """In the form of the sequence-classification conversion."""
    folder = make_checkpoint(tmp_path_factory.mktemp("reranker"))
    edit_json(folder / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "yes"})
    edit_tensors(folder, lambda tensors: tensors.update({"score.weight": tensors.pop("lm_head.weight")[:1].clone()}))
    return folder


@pytest.fixture(params=["native", "stock"])
def kernels(request):
    return request.param


@pytest.fixture
def model(tiny):
    return Model(tiny)


@pytest.fixture
def checkpoint(tmp_path, checkpoint_of):
    """A copy of the tiny Qwen3 checkpoint that a test may change."""
    return Path(shutil.copytree(checkpoint_of("qwen3"), tmp_path / "checkpoint"))


@pytest.fixture(scope="session")
def real_export(exported_once):
    @functools.cache
    def run(repository, precision):
        try:
            folder = download(repository)
        except InputError as error:
            pytest.skip(str(error))
        return folder, exported_once(str, repository, "--precision", precision)

    return run


@pytest.fixture(scope="session")
def commands():
    return Path(sys.executable).parent
