"""Publish a graph and its data file so that, killed at any moment, the old or the new export is whole."""

import gc
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from filelock import FileLock, Timeout

from qwen_export.write.graph import point_at
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import read_metadata

STAGED_GRAPH, STAGED_DATA = "graph.onnx", "weights"
_SUFFIX = ".partial"


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A hidden folder beside the output, and so on its file system. It is gone afterwards."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if _sweep(out):
        raise InputError(f"{out}: another export is writing to this path")
    _check_replaceable(out)
    folder = Path(tempfile.mkdtemp(_SUFFIX, f".{out.name}.", out.parent))
    try:
        with FileLock(folder / "lock"):
            yield folder
    finally:
        _sweep(out)


def discard(folder: Path) -> None:
    """A staged export that is no longer needed."""
    close_dropped_sessions()
    shutil.rmtree(folder)


def save_graph(model: ir.Model, metadata: Metadata, path: Path) -> None:
    """Write the graph so that it reads its weights from the data file that the metadata names."""
    point_at(model, metadata.data_file)
    model.metadata_props.update(metadata.to_entries())
    path.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))
    flush_to_disk(path)


def publish(
    model: ir.Model, metadata: Metadata, folder: Path, out: Path, data_name: str, others: Mapping[Path, str]
) -> int:
    """Move the export into place, with any other text files that go with it. Returns its size."""
    close_dropped_sessions()
    _check_replaceable(out)
    final, data = folder / "final", out.with_name(data_name)
    staged_others = {target: folder / f"other{index}" for index, target in enumerate(others)}
    for target, staged in staged_others.items():
        staged.write_text(others[target], "utf-8")
        flush_to_disk(staged)
    save_graph(model, replace(metadata, data_file=metadata.data_file and data_name), final)
    if metadata.data_file:
        save_graph(model, replace(metadata, data_file=f"{folder.name}/{STAGED_DATA}"), folder / "interim")
        _replace_pair(folder, out, data)
    else:
        had_data = _data_file_of(out) == data_name
        os.replace(final, out)
        if had_data:
            data.unlink(missing_ok=True)
    for target, staged in staged_others.items():
        os.replace(staged, target)
    return out.stat().st_size + metadata.data_bytes


def _replace_pair(folder: Path, out: Path, data: Path) -> None:
    """Two files cannot be renamed at once, so an interim graph, which reads the staged weights, bridges the gap."""
    if data.is_dir():
        raise InputError(f"{data}: is a folder, and the weights must go here")
    second_name = folder / "link"
    try:
        os.link(folder / STAGED_DATA, second_name)
    except OSError:  # FAT and some network file systems have no hard links
        shutil.copyfile(folder / STAGED_DATA, second_name)
    flush_to_disk(second_name)
    # Everything is on disk by now: nothing below can run out of space.
    os.replace(folder / "interim", out)
    os.replace(second_name, data)
    os.replace(folder / "final", out)


def close_dropped_sessions() -> None:
    """They hold their files until they are collected, and Windows neither moves nor deletes an open file."""
    if sys.platform == "win32":
        gc.collect()


def _check_replaceable(out: Path) -> None:
    """Windows refuses to rename an open file, even to its own name."""
    if sys.platform == "win32":
        for path in (out, out.parent / (_data_file_of(out) or out.name)):
            try:
                os.replace(path, path)
            except FileNotFoundError:
                pass
            except PermissionError as error:
                raise InputError(f"{path}: is in use; close the model, or export to another name") from error


def _data_file_of(out: Path) -> str:
    try:
        return read_metadata(out).data_file
    except (InputError, OSError):
        return ""


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sweep(out: Path) -> bool:
    """Remove this output's staging folders, except any in use. Returns whether an export is at work in one."""
    needed = _data_file_of(out).partition("/")[0]
    busy = False
    for folder in out.parent.glob(f".{glob.escape(out.name)}.{'?' * 8}{_SUFFIX}"):
        try:
            with FileLock(folder / "lock", timeout=0):
                pass
        except Timeout:
            busy = True
        else:
            if folder.name != needed:
                shutil.rmtree(folder, ignore_errors=True)
    return busy
