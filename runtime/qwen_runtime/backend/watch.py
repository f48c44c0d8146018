"""Notice when the mapped weights are overwritten in place, which would give garbage or a bus error."""

import os
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata

if sys.platform == "linux":
    import fcntl


class WeightsWatch:
    """Follows the file itself and not its name, so replacing it by a rename disturbs nothing.

    On Linux, the file's owner can also take a lease, which makes a writer wait until the step is over.
    """

    def __init__(self, path: Path, metadata: Metadata) -> None:
        self._path = path.parent / metadata.data_file if metadata.data_file else path
        self._file = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._stamp = self._read_stamp()
        self._lessee = None  # a forked child shares the lease, and must leave it alone
        if sys.platform == "linux":
            with suppress(OSError):
                self._take_lease()
                self._end_lease()
                self._lessee = os.getpid()

    @property
    def changed(self) -> bool:
        return self._read_stamp() != self._stamp

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        leased = False
        try:
            if self._lessee == os.getpid():
                try:
                    self._take_lease()
                    leased = True
                except BlockingIOError as error:  # someone has it open for writing
                    raise self._error() from error
                except OSError:  # it has a new owner
                    self._lessee = None
            if self.changed:
                raise self._error()
            yield
            if not leased and self.changed:
                raise self._error()
        finally:
            if leased:
                self._end_lease()

    def _take_lease(self) -> None:
        fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # a waiting writer sends this, and it is ignored
        fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def _end_lease(self) -> None:
        with suppress(OSError):  # the system ends a lease that a writer has waited too long for
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def _error(self) -> QwenOnnxError:
        return QwenOnnxError(
            f"{self._path}: overwritten while the model was loaded; load it again. "
            "To swap a running model's files, copy the new ones under other names and rename them"
        )
