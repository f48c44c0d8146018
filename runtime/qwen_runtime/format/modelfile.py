"""Read an export's metadata, and check its data file, before ONNX Runtime sees either."""

import json
import mmap
from contextlib import suppress
from pathlib import Path

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import FORMAT_VERSION, HUB_CONFIG, VERSION_KEY, Metadata
from qwen_runtime.format.foreign import (
    EXPORT_IT,
    describe_adapter,
    describe_file,
    describe_folder,
    describe_missing,
    describe_stand_in,
)
from qwen_runtime.format.protobuf import fields

_GRAPH_FIELD, _METADATA_FIELD = 7, 14  # of ModelProto
_INITIALIZER_FIELD = 5  # of GraphProto
_NAME_FIELD, _RAW_DATA_FIELD, _EXTERNAL_DATA_FIELD = 8, 9, 13  # of TensorProto


def find_graph(path: Path) -> Path:
    """The path itself or, for a folder written with --layout hub, the graph in it."""
    if not (path / HUB_CONFIG).is_file():
        return path
    try:
        named = Path(json.loads((path / HUB_CONFIG).read_bytes())["model"]["decoder"]["filename"])
    except KeyError:  # one of genai's own pipelines
        return path
    except (TypeError, ValueError) as error:
        raise InputError(f"{path / HUB_CONFIG}: does not name a graph") from error
    graph = path / "onnx" / named.name
    return graph if named.parent.name == "onnx" or graph.is_file() else path


def read_metadata(path: Path) -> Metadata:
    """The metadata of a whole export of a known format, or an error that says what is wrong."""
    if path.is_dir():
        raise InputError(f"{path}: {describe_folder(path, _is_export)}")
    if not path.is_file():
        raise InputError(f"{path}: {describe_missing(path)}")
    try:
        entries = _metadata_entries(path)
        version = int(entries.get(VERSION_KEY, 0))
        metadata = Metadata.from_entries(entries) if 1 <= version <= FORMAT_VERSION else None
    except (IndexError, RecursionError, TypeError, ValueError) as error:
        words = describe_file(path) or "not an ONNX file, or cut short; copy or export it again"
        raise InputError(f"{path}: {words}") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version} is newer than this runtime's {FORMAT_VERSION}; upgrade qwen-onnx"
        )
    if metadata is None:
        words = f"an ONNX file not written by export-onnx (no {VERSION_KEY} in its metadata); {EXPORT_IT}"
        raise InputError(f"{path}: {describe_adapter(path) or words}")
    return metadata


def check_data_file(path: Path, metadata: Metadata) -> None:
    if not metadata.data_file:
        return
    name = Path(metadata.data_file)
    if name.is_absolute() or ".." in name.parts:
        raise InputError(f"{path}: names a data file outside its folder ({name}); refused")
    data = path.parent / name
    if not data.is_file():
        raise InputError(f"{data}: missing; it holds the weights, so copy it beside {path.name}")
    size = data.stat().st_size
    if size < metadata.data_bytes and (words := describe_stand_in(data)):
        raise InputError(f"{data}: {words}")
    if size < metadata.data_bytes:
        raise InputError(
            f"{data}: cut short or from another export ({size} bytes of {metadata.data_bytes}); copy both files again"
        )
    with data.open("rb") as file:
        file.seek(size - len(metadata.data_id))
        if size != metadata.data_bytes or file.read() != metadata.data_id.encode():
            raise InputError(f"{data}: from another export than {path.name}; copy both files again")


def weights_path(path: Path, metadata: Metadata) -> Path:
    return path.parent / metadata.data_file if metadata.data_file else path


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def graph_extent(buffer: mmap.mmap) -> tuple[int, int]:
    return next((start, end) for number, start, end in fields(buffer, 0, len(buffer)) if number == _GRAPH_FIELD)


def initializer_offsets(buffer: mmap.mmap) -> dict[str, int]:
    """Where the bytes of each tensor lie in a single-file export."""
    tensors = (_parts(buffer, *tensor) for tensor in _initializers(buffer))
    return {buffer[parts[_NAME_FIELD]].decode(): parts[_RAW_DATA_FIELD].start for parts in tensors}


def external_extents(buffer: mmap.mmap) -> list[tuple[int, int]]:
    """Start and end of each tensor that the graph reads from its data file, in the order in which they lie."""
    extents = []
    for tensor in _initializers(buffer):
        if place := _entries(buffer, *tensor, _EXTERNAL_DATA_FIELD):
            offset = int(place.get("offset", 0))
            extents.append((offset, offset + int(place.get("length", 0))))
    return sorted(extents)


def _initializers(buffer: mmap.mmap) -> list[tuple[int, int]]:
    parts = fields(buffer, *graph_extent(buffer))
    return [(start, end) for number, start, end in parts if number == _INITIALIZER_FIELD]


def _is_export(path: Path) -> bool:
    with suppress(IndexError, OSError, ValueError):
        return VERSION_KEY in _metadata_entries(path)
    return False


def _metadata_entries(path: Path) -> dict[str, str]:
    # Skipping over the graph takes microseconds; a protobuf library would load it, weights and all.
    with map_file(path) as buffer:
        return _entries(buffer, 0, len(buffer), _METADATA_FIELD)


def _entries(buffer: mmap.mmap, start: int, end: int, field: int) -> dict[str, str]:
    """The keys and values in one repeated field of a message."""
    entries = {}
    for number, *extent in fields(buffer, start, end):
        if number == field:
            pair = {part: buffer[low:high].decode() for part, low, high in fields(buffer, *extent)}
            entries[pair.get(1, "")] = pair.get(2, "")
    return entries


def _parts(buffer: mmap.mmap, start: int, end: int) -> dict[int, slice]:
    return {number: slice(low, high) for number, low, high in fields(buffer, start, end)}
