"""Say what was given in place of an export, and what to do about it."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path

from qwen_runtime.format.contract import ADAPTER_MARK, HUB_CONFIG

EXPORT_IT = "run export-onnx on the Hugging Face checkpoint that it was made from, and give the file that it writes"
_GIVE_EXPORT = "give the .onnx file that export-onnx wrote"
_MOST_NAMED = 4


def describe_missing(path: Path) -> str:
    if path.exists():
        return f"not a file; {_GIVE_EXPORT}"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix()) and not path.parent.exists() and path.suffix != ".onnx":
        return f"no such file; if it is a model on the hub, {_export_command(path)}"
    return f"no such file; {_GIVE_EXPORT}"


def describe_stand_in(path: Path) -> str:
    """Empty unless it is what a download leaves in place of a large file."""
    start = _start_of(path).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, and not the file itself; run git lfs pull"
    if start.startswith((b"<!doctype html", b"<html")):
        return "a web page, and not the file itself; download it again from its direct link"
    return ""


def describe_adapter(path: Path) -> str:
    """Empty unless it is a converted one."""
    words = "an adapter, and not a model; give the export that it was made for, and this file as --adapter"
    return words if _start_of(path).startswith(ADAPTER_MARK) else ""


def describe_file(path: Path) -> str:
    """For a file that is not ONNX. Empty if nothing more can be said."""
    start = _start_of(path)
    if words := describe_stand_in(path) or describe_adapter(path):
        return words
    if start.startswith(b"GGUF"):
        return f"a GGUF model, which is not exported yet; {_export_command(path)}"
    if start[4:8] == b"ORTM":
        return f"a model in ONNX Runtime's .ort format; {_GIVE_EXPORT}"
    if graph := re.fullmatch(r"(.+\.onnx)[._]data", path.name):
        return f"the weights of an ONNX model; give its graph, {path.with_name(graph[1])}"
    if start[8:10] == b'{"' or path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".json"):
        if words := _describe_source(path.parent):
            return f"one file of {words}"
        if path.suffix != ".json":
            return "a checkpoint's weights; run export-onnx on the folder that has them with their config.json"
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        return f"an archive; unpack it, and {_GIVE_EXPORT}"
    return ""


def describe_folder(folder: Path, is_export: Callable[[Path], bool]) -> str:
    graphs = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    if exports := [str(graph) for graph in graphs if is_export(graph)]:
        return f"a folder; give the export in it: {' or '.join(exports[:_MOST_NAMED])}"
    if words := _describe_source(folder):
        return words
    if _holds(folder, HUB_CONFIG, f"*/{HUB_CONFIG}", f"*/*/{HUB_CONFIG}"):
        return f"holds a model for onnxruntime-genai that was not written by export-onnx; {EXPORT_IT}"
    if graphs:
        words = describe_stand_in(graphs[0]) if graphs[0].is_file() else ""
        foreign = f"holds ONNX files from optimum or another tool, not written by export-onnx; {EXPORT_IT}"
        return f"{graphs[0].name} is {words}" if words else foreign
    if _holds(folder, "*.gguf"):
        return f"holds a GGUF model, which is not exported yet; {_export_command(folder)}"
    return f"a folder with no export in it; {_GIVE_EXPORT}"


def _describe_source(folder: Path) -> str:
    """Empty unless export-onnx takes this folder."""
    if _holds(folder, "adapter_config.json"):
        return f"a LoRA adapter, which is not exported yet; {_export_command(folder)}"
    if _holds(folder, "config.json") and _holds(folder, "*.safetensors", "pytorch_model*.bin"):
        return f"a Hugging Face checkpoint, which is not exported yet; {_export_command(folder)}"
    return ""


def _export_command(source: Path) -> str:
    return f"run `export-onnx {shlex.quote(str(source))} out.onnx`, and give out.onnx"


def _holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
