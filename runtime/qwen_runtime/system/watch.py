"""Notice when the mapped weights are overwritten in place, which would give garbage or a bus error."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.integrity import StoredWeights

if sys.platform == "linux":
    import fcntl

_PATIENCE = 20  # pauses of 10 ms, for a program such as touch that opens the file and writes nothing


class _Stamp(NamedTuple):
    size: int
    written: int  # touch changes this too
    altered: int  # and chmod, a link or a rename this; unlike `written`, no program can set it back


class WeightsWatch:
    """Follows the file itself and not its name, so replacing it by a rename disturbs nothing.

    The file's times say when to look, and its stored hashes whether anything has changed.

    On Linux, the file's owner can also take a lease, which makes a writer wait until the step is over.
    """

    def __init__(self, path: Path, metadata: Metadata) -> None:
        """Refuses weights that are damaged from the start."""
        self._weights = StoredWeights(path, metadata)
        self._path, self._file = self._weights.path, self._weights.descriptor
        self._good = self._read_stamp()  # the last at which the weights were right
        self._bad: _Stamp | None = None
        self._weights.check_quickly()
        self._lessee = os.getpid() if sys.platform == "linux" else None  # a forked child must leave the lease alone
        self._leased = False
        try:
            self._take_lease()
        except OSError:  # it is someone else's, or whoever wrote it still has it open
            self._lessee = None

    @property
    def changed(self) -> bool:
        """As far as a quick look tells, from any thread."""
        stamp = self._read_stamp()
        return stamp != self._good and self._looks_changed(stamp)

    def __enter__(self) -> None:
        """Around each use of the weights. The lease is kept from one to the next, since taking it is slow."""
        if self._leased and self._lessee == os.getpid() and fcntl.fcntl(self._file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return
        self.rest()
        try:
            self._await_lease()
        except BlockingIOError as error:  # someone has it open for writing
            raise self._error() from error
        except OSError:  # it has a new owner
            self._lessee = None
        if not self._is_intact():
            self.rest()
            raise self._error()

    def __exit__(self, *_: object) -> None:
        if not self._leased and not self._is_intact():
            raise self._error()

    def rest(self) -> None:
        """Let writers in. Without this, one waits for the next use, or for 45 seconds."""
        if self._leased and self._lessee == os.getpid():
            with suppress(OSError):  # the system may have ended it
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._leased = False

    def _is_intact(self) -> bool:
        """Reads the whole file, once, after anything that may have written to it."""
        if (stamp := self._read_stamp()) == self._good:
            return True
        if self._looks_changed(stamp) or (stamp.written != self._good.written and not self._weights.match_hash()):
            self._bad = stamp
            return False
        self._good = stamp
        return True

    def _looks_changed(self, stamp: _Stamp) -> bool:
        if stamp == self._bad or stamp.size != self._good.size:
            return True
        return not self._weights.look_right() if self._weights.has_hash else stamp.written != self._good.written

    def _await_lease(self) -> None:
        for _ in range(_PATIENCE):
            with suppress(BlockingIOError):
                return self._take_lease()
            time.sleep(0.01)
        self._take_lease()

    def _take_lease(self) -> None:
        if self._lessee == os.getpid():
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # a waiting writer sends this, and it is ignored
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased = True

    def _read_stamp(self) -> _Stamp:
        status = os.fstat(self._file)
        return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _error(self) -> QwenOnnxError:
        return QwenOnnxError(
            f"{self._path}: overwritten while the model was loaded; load it again. "
            "To swap a running model's files, copy the new ones under other names and rename them"
        )
