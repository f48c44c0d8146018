import functools
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import qwen_runtime  # noqa: F401  (before onnxruntime, for its telemetry switch)
from checkpoints import export, make_checkpoint
from qwen_export.read.source import download
from qwen_runtime import InputError, Model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def export_of(tmp_path_factory, checkpoint_of):
    @functools.cache
    def run(family, *flags):
        return export(checkpoint_of(family), tmp_path_factory.mktemp("export") / "out.onnx", *flags)

    return run


@pytest.fixture(scope="session")
def tiny(export_of):
    return export_of("qwen3")


@pytest.fixture
def model(tiny):
    return Model(tiny)


@pytest.fixture
def checkpoint(tmp_path, checkpoint_of):
    """A copy of the tiny Qwen3 checkpoint that a test may change."""
    return Path(shutil.copytree(checkpoint_of("qwen3"), tmp_path / "checkpoint"))


@pytest.fixture(scope="session")
def real_export(tmp_path_factory):
    @functools.cache
    def run(repository, precision):
        try:
            folder = download(repository)
        except InputError as error:
            pytest.skip(str(error))
        return folder, export(repository, tmp_path_factory.mktemp("real") / "out.onnx", "--precision", precision)

    return run


@pytest.fixture(scope="session")
def commands():
    return Path(sys.executable).parent
