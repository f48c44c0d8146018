"""Windows neither replaces nor deletes a file that is open or mapped. Here Linux is held to the same rule."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from checkpoints import export
from qwen_export.cli import main
from qwen_export.write import bundle
from qwen_runtime import Model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")


def identity(path):
    return os.path.exists(path) and (os.stat(path).st_dev, os.stat(path).st_ino)


def refuse_if_open(*paths):
    process = psutil.Process()
    held = {identity(each.path) for each in [*process.open_files(), *process.memory_maps()]} - {False}
    for path in paths:
        if identity(path) in held:
            raise PermissionError(13, "The process cannot access the file", str(path))


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    replace, rmtree = os.replace, shutil.rmtree
    monkeypatch.setattr(os, "replace", lambda old, new: refuse_if_open(old, new) or replace(old, new))
    monkeypatch.setattr(
        shutil, "rmtree", lambda top, **how: refuse_if_open(*Path(top).rglob("*")) or rmtree(top, **how)
    )
    monkeypatch.setattr(bundle, "sys", SimpleNamespace(platform="win32"))


def test_an_export_closes_its_files_and_leaves_a_loaded_model_alone(checkpoint, tmp_path, capsys):
    out = export(checkpoint, tmp_path / "models/out.onnx", "--precision", "int8")
    before = {path.name: path.read_bytes() for path in out.parent.iterdir()}
    with Model(out):
        assert main([str(checkpoint), str(out)]) == 1
        assert "out.onnx.data: is in use" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in out.parent.iterdir()} == before
    refuse_if_open(*out.parent.iterdir())
