"""A folder of checked files within a size, for any number of processes. Whatever goes wrong loses only entries.

An entry is its bytes and then a hash of its name and those, so nothing needs a lock or a flush to disk.
"""

import errno
import logging
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from qwen_runtime.errors import InputError

DEFAULT_BYTES = 10 * 2**30
PAGES, STATES = "pages", "states"
_OWN_NAME = re.compile(r"[0-9a-f]{32}(-\d+)?(\.\w+)?")
_HASH_BYTES = 16
_BATCHES = 32  # room is made for this share of the size at a time, since that takes a look at every file

_log = logging.getLogger("qwen_runtime")


class Entries:
    """A name is PAGES or STATES, a slash, 32 hex digits, and perhaps a dash and a number."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder.expanduser().absolute(), limit
        self._room, self._has_failed = 0, False
        if sys.platform == "win32" and not _makes_private_folders(sys.version_info[:3]):
            raise InputError(f"{folder}: this Python cannot keep a cache from other users; use 3.12.4 or newer")
        try:
            self._make_folders()
        except OSError as error:
            raise InputError(f"{folder}: cannot be the cache folder: {error.strerror}") from error

    def names(self, kind: str) -> set[str]:
        with suppress(OSError):
            return {f"{kind}/{name}" for name in os.listdir(self._folder / kind) if _OWN_NAME.fullmatch(name)}
        return set()

    def read(self, name: str, parts: Sequence[NDArray[Any]]) -> bool:
        """False for a miss, which may have overwritten the parts."""
        try:
            with open(self._folder / name, "rb") as file:
                is_whole = all(file.readinto(part.data) == part.nbytes for part in parts)
                is_right = is_whole and file.read(_HASH_BYTES + 1) == _hash(name, parts)
            if not is_right:
                os.unlink(self._folder / name)
        except OSError:
            return False
        return is_right

    def touch(self, name: str, used_at: int) -> bool:
        """False if it is not there. `used_at` is in nanoseconds, and the earliest go first."""
        with suppress(OSError):
            os.utime(self._folder / name, ns=(used_at, used_at))
            return True
        return False

    def keep(self, name: str, parts: Sequence[NDArray[Any]], used_at: int) -> bool:
        size = sum(part.nbytes for part in parts) + _HASH_BYTES
        try:
            if self._make_room(size, used_at):
                self._write_on_any_disk(name, parts, size, used_at)
                return True
        except (OSError, InputError) as error:
            if not self._has_failed:
                _log.warning("%s: part of the cache could not be saved: %s", self._folder, error)
            self._has_failed, self._room = True, 0
        return False

    def _make_folders(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for kind in (PAGES, STATES):
            (own := self._folder / kind).mkdir(mode=0o700, exist_ok=True)
            if sys.platform != "win32" and ((status := own.stat()).st_uid != os.getuid() or status.st_mode & 0o077):
                raise InputError(f"{own}: other users can reach it, and a cache holds what was typed; chmod 700 it")

    def _write_on_any_disk(self, name: str, parts: Sequence[NDArray[Any]], size: int, used_at: int) -> None:
        """A disk may fill up before the folder does. Then older entries make room all the same."""
        while True:
            try:
                return self._write(name, parts, used_at)
            except OSError as error:
                files = self._files() if error.errno in (errno.ENOSPC, errno.EDQUOT) else []
                if not self._evict(files, max(size, sum(length for _, length, _ in files) // _BATCHES), used_at):
                    raise

    def _write(self, name: str, parts: Sequence[NDArray[Any]], used_at: int) -> None:
        path = self._folder / name
        descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([*(part.data for part in parts), _hash(name, parts)])
            os.utime(partial, ns=(used_at, used_at))
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _make_room(self, size: int, used_at: int) -> bool:
        if self._room < size:
            self._make_folders()  # they may have been deleted, to clear them
            files, wanted = self._files(), max(size, self._limit // _BATCHES)
            free = self._limit - sum(length for _, length, _ in files)
            if size <= self._limit:
                free += self._evict(files, wanted - free, used_at)
            self._room = min(free, wanted)
        self._room -= size
        return self._room >= 0

    def _evict(self, files: list[tuple[int, int, Path]], wanted: int, used_at: int) -> int:
        """The oldest, and none that is as young as `used_at`. Returns the bytes that this has freed."""
        freed = 0
        for time, length, path in sorted(files):
            if freed >= wanted or time >= used_at:
                break
            with suppress(PermissionError):  # on Windows, another process is reading it
                path.unlink(missing_ok=True)
                freed += length
        return freed

    def _files(self) -> list[tuple[int, int, Path]]:
        files = []
        for name in self.names(PAGES) | self.names(STATES):
            with suppress(FileNotFoundError):
                status = (path := self._folder / name).stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        return files


def _makes_private_folders(version: tuple[int, ...]) -> bool:
    """On Windows, earlier ones ignore the mode of a new folder."""
    return version >= (3, 12, 4) or (3, 11, 10) <= version < (3, 12)


def _hash(name: str, parts: Sequence[NDArray[Any]]) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    for part in parts:
        digest.update(part.data)
    return digest.digest()
