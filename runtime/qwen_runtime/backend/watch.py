"""Notice when the mapped weights are overwritten in place, which would give garbage or a bus error."""

import os
import signal
import sys
import weakref
from contextlib import suppress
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
        self._lessee = os.getpid() if sys.platform == "linux" else None  # a forked child must leave the lease alone
        self._leased = False
        try:
            self._take_lease()
        except OSError:  # it is someone else's, or whoever wrote it still has it open
            self._lessee = None

    @property
    def changed(self) -> bool:
        return self._read_stamp() != self._stamp

    def __enter__(self) -> None:
        """Around each use of the weights. The lease is kept from one to the next, since taking it is slow."""
        if self._leased and self._lessee == os.getpid() and fcntl.fcntl(self._file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return
        self.rest()
        try:
            self._take_lease()
        except BlockingIOError as error:  # someone has it open for writing
            raise self._error() from error
        except OSError:  # it has a new owner
            self._lessee = None
        if self.changed:
            self.rest()
            raise self._error()

    def __exit__(self, *_: object) -> None:
        if not self._leased and self.changed:
            raise self._error()

    def rest(self) -> None:
        """Let writers in. Without this, one waits for the next use, or for 45 seconds."""
        if self._leased and self._lessee == os.getpid():
            with suppress(OSError):  # the system may have ended it
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._leased = False

    def _take_lease(self) -> None:
        if self._lessee == os.getpid():
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # a waiting writer sends this, and it is ignored
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased = True

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def _error(self) -> QwenOnnxError:
        return QwenOnnxError(
            f"{self._path}: overwritten while the model was loaded; load it again. "
            "To swap a running model's files, copy the new ones under other names and rename them"
        )
