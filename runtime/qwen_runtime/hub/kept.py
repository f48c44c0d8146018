"""The user's cache folder: exports that the commands made, and a note of where each hub id last led."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from qwen_runtime.errors import InputError
from qwen_runtime.format.integrity import StoredWeights
from qwen_runtime.format.modelfile import check_data_file, read_metadata, weights_path
from qwen_runtime.hub.ids import HubId

PRECISION = "int8"
_READ_BYTES = 2**18


class Found(NamedTuple):
    path: Path
    name: str  # which leads to the same export later, from any folder: a hub id with its commit, or a whole path


def export_path(pinned: HubId) -> Path:
    if pinned.file:
        return folder_of(pinned) / f"{pinned.revision}-{quote(pinned.file, safe='')}" / "model.onnx"
    return folder_of(pinned) / pinned.revision / f"{PRECISION}.onnx"


def is_whole(path: Path) -> bool:
    """Every byte, if it has been sealed. Otherwise as far as loading it would check."""
    with suppress(InputError, OSError):
        check_data_file(path, metadata := read_metadata(path))
        StoredWeights(path, metadata).check_quickly()
        return not _seal_of(path).exists() or _seal_of(path).read_bytes() == _checksum(path)
    return False


def seal(path: Path) -> None:
    """Nobody looks after a kept export, so it has to be found out if it decays."""
    _seal_of(path).write_bytes(_checksum(path))


def _seal_of(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _checksum(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    for each in dict.fromkeys([path, weights_path(path, read_metadata(path))]):
        with each.open("rb") as file:
            while piece := file.read(_READ_BYTES):
                digest.update(piece)
    return digest.hexdigest().encode()


def recall(asked: HubId) -> Found | None:
    with suppress(OSError, TypeError, ValueError):
        path, name = json.loads(_note(asked).read_bytes())
        if is_whole(Path(path)):
            return Found(Path(path), name)
    return None


def remember(asked: HubId, found: Found) -> None:
    """A note only saves a look-up, so a folder that cannot be written is no failure."""
    note = _note(asked)
    partial = note.with_suffix(f".{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps([str(found.path), found.name]), "utf-8")
        os.replace(partial, note)


def note_download(repository: str) -> None:
    """So that what it takes in the client's cache is listed."""
    with suppress(OSError):
        folder_of(HubId(repository)).mkdir(parents=True, exist_ok=True)


def _note(asked: HubId) -> Path:
    """An id with no revision shares the note of @main, which is how that moves it on."""
    name = hashlib.sha256(json.dumps([asked.revision or "main", asked.file]).encode()).hexdigest()[:32]
    return folder_of(asked) / "notes" / f"{name}.json"


def folder_of(asked: HubId) -> Path:
    return home() / asked.repository.replace("/", "--")


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "qwen-onnx"
