"""Publish a graph and its data file so that, killed at any moment, the old or the new export is whole."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from filelock import FileLock, Timeout

from qwen_export.graph import point_at
from qwen_runtime.contract import Metadata
from qwen_runtime.errors import InputError
from qwen_runtime.modelfile import read_metadata

STAGED_GRAPH, STAGED_DATA = "graph.onnx", "weights"
_SUFFIX = ".partial"


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A hidden folder beside the output, and so on its file system. It is gone afterwards."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if _sweep(out):
        raise InputError(f"{out}: another export is writing to this path")
    folder = Path(tempfile.mkdtemp(_SUFFIX, f".{out.name}.", out.parent))
    try:
        with FileLock(folder / "lock"):
            yield folder
    finally:
        _sweep(out)


def save_graph(model: ir.Model, metadata: Metadata, path: Path, location: str) -> Metadata:
    """Write the graph so that it reads its weights from `location`. Returns the metadata as written."""
    metadata = replace(metadata, data_file=location)
    point_at(model, location)
    model.metadata_props.update(metadata.to_entries())
    with path.open("wb") as file:
        file.write(ir.to_proto(model).SerializeToString(deterministic=True))
    flush_to_disk(path)
    return metadata


def publish(model: ir.Model, metadata: Metadata, folder: Path, out: Path) -> None:
    """Two files cannot be renamed at once, so an interim graph, which reads the staged weights, bridges the gap."""
    data_name = f"{out.name}.data"
    interim, final, second_name = folder / "interim", folder / "final", folder / "link"
    save_graph(model, metadata, interim, f"{folder.name}/{STAGED_DATA}")
    save_graph(model, metadata, final, data_name)
    try:
        os.link(folder / STAGED_DATA, second_name)
    except OSError:  # FAT and some network file systems have no hard links
        shutil.copyfile(folder / STAGED_DATA, second_name)
    flush_to_disk(second_name)
    # Everything is on disk by now: nothing below can run out of space.
    os.replace(interim, out)
    try:
        os.replace(second_name, out.with_name(data_name))
    finally:
        if not second_name.exists():
            os.replace(final, out)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sweep(out: Path) -> bool:
    """Remove this output's staging folders, except any in use. Returns whether an export is at work in one."""
    needed = ""
    with suppress(InputError, OSError):
        needed = read_metadata(out).data_file.partition("/")[0]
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
