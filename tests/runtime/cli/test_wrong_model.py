"""Something else is given in place of an export."""

import json
import shutil

import onnx
import pytest

from qwen_runtime import InputError, Model
from qwen_runtime.cli import bench, generate, info, serve
from qwen_runtime.server.settings import Settings

GGUF = b"GGUF\x03\0\0\0" + bytes(99)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
FOREIGN = onnx.helper.make_model(onnx.helper.make_graph([], "other", [], [])).SerializeToString()
GENAI = {"genai_config.json": json.dumps({"model": {"decoder": {"filename": "model.onnx"}}}).encode()}
CHECKPOINT = {"config.json": b"{}", "model.safetensors": b'\x10\0\0\0\0\0\0\0{"a": {}}'}


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        ({"q4.gguf": GGUF}, "q4.gguf", "GGUF.*`export-onnx q4.gguf out.onnx`"),
        ({"sha256-ab": GGUF}, "sha256-ab", "GGUF"),
        ({"q4.gguf": GGUF}, "", "GGUF"),
        (GENAI | {"model.onnx": FOREIGN}, "", "onnxruntime-genai.*run export-onnx"),
        ({"cpu/int4/genai_config.json": b"{}"}, "", "onnxruntime-genai"),
        ({"config.json": b"{}", "onnx/model_q4.onnx": FOREIGN}, "", "optimum.*run export-onnx"),
        ({"model.onnx": FOREIGN}, "model.onnx", "not written by export-onnx.*run export-onnx"),
        (CHECKPOINT, "", "checkpoint.*`export-onnx .* out.onnx`"),
        (CHECKPOINT, "model.safetensors", "one file of a Hugging Face checkpoint"),
        (CHECKPOINT, "config.json", "one file of a Hugging Face checkpoint"),
        ({"adapter_config.json": b"{}"}, "", "adapter.*export-onnx"),
        ({"a.onnx.data": bytes(99)}, "a.onnx.data", r"give its graph, .*a\.onnx$"),
        ({"a.onnx": POINTER}, "a.onnx", "git lfs pull"),
        ({"a.onnx": b"<!DOCTYPE html>\n<html>"}, "a.onnx", "a web page"),
        ({}, "", "no export in it"),
    ],
)
def test_the_error_says_what_it_is_and_what_to_do(tmp_path, monkeypatch, files, given, words):
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        Model(given)


@pytest.mark.parametrize(("command", "flags"), [(generate, "--prompt a"), (info, ""), (bench, ""), (serve, "--port 0")])
def test_every_command_says_it(tmp_path, capsys, command, flags):
    (tmp_path / "a.gguf").write_bytes(GGUF)
    assert command.main([str(tmp_path / "a.gguf"), *flags.split()]) == 1
    assert "GGUF" in capsys.readouterr().err


def test_the_folder_of_an_export_and_its_undownloaded_weights(tiny, tmp_path):
    shutil.copy(tiny, tmp_path)
    with pytest.raises(InputError, match=r"give the export in it: .*out\.onnx"):
        Model(tmp_path)
    (tmp_path / "out.onnx.data").write_bytes(POINTER)
    with pytest.raises(InputError, match=r"out\.onnx\.data: a Git LFS pointer"):
        Model(tmp_path / "out.onnx")


def test_a_model_is_served_under_its_whole_name(tmp_path, monkeypatch):
    (tmp_path / "Qwen3-0.6B").mkdir()
    (tmp_path / "v1.final").mkdir()
    monkeypatch.chdir(tmp_path / "Qwen3-0.6B")
    paths = Settings([".", "../v1.final/", "Qwen3-1.7B.onnx", "Qwen2.5-3B"]).paths
    assert list(paths) == ["Qwen3-0.6B", "v1.final", "Qwen3-1.7B", "Qwen2.5-3B"]
