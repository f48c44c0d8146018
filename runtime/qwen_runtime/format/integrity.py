"""Check the weights against the hashes that their export stored. Bytes are compared, so no processor can disagree.

A data file is the tensors, a mark, the SHA-256 of samples of the tensors, and the SHA-256 of all that, both in hex.
An older one has only the last hash, which there is of the tensors without the padding between them.
A single file's data_id is the SHA-256 of its graph, weights and all, and then that of samples of it.
"""

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import external_extents, graph_extent, map_file, weights_path

ALIGNMENT = 4096  # of each tensor in a data file
_MARK = b"qwen_onnx.samples="
_HASH_BYTES = 64
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_QUICK_BYTES = 2**24  # up to here, even a quick check reads everything
_READ_BYTES = 2**20
_seeking = threading.Lock()

Extents = Iterable[tuple[int, int]]  # starts and ends


def samples_record(descriptor: int, end: int) -> bytes:
    """What follows the tensors, which end here."""
    return _MARK + _hash(descriptor, _samples(0, end)).encode()


def single_file_id(path: Path) -> str:
    with map_file(path) as buffer, path.open("rb") as file:
        graph = graph_extent(buffer)
        return _hash(file.fileno(), [graph]) + _hash(file.fileno(), _samples(*graph))


def weights_id(path: Path, metadata: Metadata) -> str:
    """What tells an export's weights from any other's. The first single files store none."""
    return metadata.data_id or single_file_id(path)


class StoredWeights:
    """Holds their file open, so that it is checked even after its name has gone to another."""

    def __init__(self, graph: Path, metadata: Metadata) -> None:
        self.path = weights_path(graph, metadata)
        self.descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        self._whole_hash = metadata.data_id
        self._whole: list[tuple[int, int]] = []  # what that hash is of; empty if unknown
        self._samples_hash, self._sampled = "", (0, 0)
        if metadata.data_file:
            self._find_in_data_file(graph, metadata.data_bytes - _HASH_BYTES)
        elif metadata.data_id:
            self._find_in_single_file(metadata)

    @property
    def has_hash(self) -> bool:
        return bool(self._whole)

    def match_hash(self) -> bool:
        """Reads them all."""
        return self.has_hash and _hash(self.descriptor, self._whole) == self._whole_hash

    def look_right(self) -> bool:
        """Reads a few megabytes. True where there is nothing to compare them with."""
        if self.has_hash and self._whole[-1][1] <= _QUICK_BYTES:
            return self.match_hash()
        return not self._samples_hash or _hash(self.descriptor, _samples(*self._sampled)) == self._samples_hash

    def check_quickly(self) -> None:
        if not self.look_right():
            raise self._damaged()

    def verify(self) -> None:
        if not self.has_hash:
            raise InputError(
                f"{self.path}: cannot be verified: it stores no hash that fits it, being an older single file, "
                "rewritten by another tool, or damaged at its end; export it again"
            )
        if not self.match_hash():
            raise self._damaged()

    def _find_in_data_file(self, graph: Path, hash_start: int) -> None:
        mark_start = max(0, hash_start - _HASH_BYTES - len(_MARK))
        record = _read(self.descriptor, mark_start, len(_MARK) + _HASH_BYTES)
        if record.startswith(_MARK):
            self._whole = [(0, hash_start)]
            self._samples_hash, self._sampled = record.removeprefix(_MARK).decode("latin-1"), (0, mark_start)
            return
        with map_file(graph) as buffer:
            tensors = external_extents(buffer)
        # Unless the graph still names every tensor, what was hashed is not known.
        padded_ends = [0, *(end + -end % ALIGNMENT for _, end in tensors[:-1])]
        if [start for start, _ in tensors] == padded_ends and tensors[-1][1] == hash_start:
            self._whole = tensors

    def _find_in_single_file(self, metadata: Metadata) -> None:
        with map_file(self.path) as buffer:
            graph = graph_extent(buffer)
        if graph[1] == metadata.graph_end:  # or another tool has rewritten it
            self._whole, self._sampled = [graph], graph
            self._whole_hash, self._samples_hash = metadata.data_id[:_HASH_BYTES], metadata.data_id[_HASH_BYTES:]

    def _damaged(self) -> InputError:
        return InputError(f"{self.path}: damaged: the weights do not match their stored hash; copy or export it again")


def _samples(start: int, end: int) -> Extents:
    """Evenly spread, from the first byte to the last."""
    room = max(0, end - start - _SAMPLE_BYTES)
    starts = sorted({start + room * index // (_SAMPLES - 1) for index in range(_SAMPLES)})
    return [(at, min(end, at + _SAMPLE_BYTES)) for at in starts]


def _hash(descriptor: int, extents: Extents) -> str:
    digest = hashlib.sha256()
    for start, end in extents:
        for at in range(start, end, _READ_BYTES):
            digest.update(_read(descriptor, at, min(_READ_BYTES, end - at)))
    return digest.hexdigest()


def _read(descriptor: int, start: int, count: int) -> bytes:
    """Not through a map, where a file that shrinks would be a bus error."""
    if sys.platform == "win32":
        with _seeking:
            position = os.lseek(descriptor, 0, os.SEEK_CUR)  # the exporter goes on writing there
            os.lseek(descriptor, start, os.SEEK_SET)
            content = os.read(descriptor, count)
            os.lseek(descriptor, position, os.SEEK_SET)
        return content
    return os.pread(descriptor, count, start)  # threads and forked children share the position
