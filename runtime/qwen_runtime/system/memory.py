"""Memory that takes address space alone until it is used, and ways to give memory back."""

import ctypes
import math
import mmap
import sys
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from qwen_runtime.errors import InputError, QwenOnnxError

_COMMIT, _RESERVE, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x8000, 0x4  # VirtualAlloc's
# So that a forked child has its own. Windows has no fork, and would count the memory twice against its commit limit.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
_HASHED_BYTES = 2**24  # at a time


class LazyRows:
    """Call `reach` before touching a row. Windows counts memory from when it is committed, and not from its use."""

    def __init__(self, count: int, size: int) -> None:
        self._system, self._committed = windows_memory(), 0
        try:
            memory = _reserved(self._system, count * size or 1) if self._system else _mapped(count * size or 1)
        except (OSError, OverflowError) as error:
            words = f"cannot set aside {count * size >> 20} MiB for the cache; give a lower --cache-bytes"
            raise InputError(words) from error
        self.rows = np.frombuffer(memory, np.uint8, count * size).reshape(count, size)

    def reach(self, index: int) -> NDArray[np.uint8]:
        """That row. Those before it can be used too, and rows are taken lowest first."""
        if self._system and (fresh := self.rows[self._committed : index + 1]).size:
            if not self._system.VirtualAlloc(fresh.ctypes.data, fresh.size, _COMMIT, _READ_WRITE):
                raise QwenOnnxError("the system has no more memory for the cache; give a lower --cache-bytes")
            self._committed += len(fresh)
        return self.rows[index : index + 1].reshape(-1)


def untouched_zeros(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """np.zeros asks for huge pages, which would make all of it resident once each part has been touched."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=_PRIVATE), dtype).reshape(
        shape
    )


def hash_mapped(file: mmap.mmap) -> str:
    """Without leaving the file resident."""
    digest = xxhash.xxh3_128()
    for start in range(0, len(file), _HASHED_BYTES):
        digest.update(memoryview(file)[start : start + _HASHED_BYTES])
        if sys.platform != "win32":
            file.madvise(mmap.MADV_DONTNEED, start, min(_HASHED_BYTES, len(file) - start))
    return digest.hexdigest()


def return_freed_memory() -> None:
    """glibc keeps what has been freed, until it is asked."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def windows_memory() -> Any:
    """None on any other system."""
    if sys.platform != "win32":
        return None
    system, address, size, flags = ctypes.WinDLL("kernel32"), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
    system.VirtualAlloc.argtypes, system.VirtualAlloc.restype = [address, size, flags, flags], address
    system.VirtualFree.argtypes = [address, size, flags]
    return system


def _reserved(system: Any, size: int) -> Any:
    if not (address := system.VirtualAlloc(None, size, _RESERVE, _READ_WRITE)):
        raise OSError("no address space")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, system.VirtualFree, address, 0, _RELEASE).atexit = False  # a thread may still be in a step
    return memory


def _mapped(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
