"""The file behind standard output, in each system's way."""

import os
import stat
import sys
from contextlib import suppress
from typing import BinaryIO

if sys.platform == "win32":
    import ctypes
    import msvcrt

    def _path_of(descriptor: int) -> str:
        path, handle = ctypes.create_unicode_buffer(32768), ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, path, len(path), 0)
        return path.value

    def lock(output: BinaryIO, exclusive: bool) -> bool:
        """cmd.exe has done so: it opens the file for no second writer."""
        return True

    def was_emptied() -> bool:
        return False  # > and >> leave a handle of the same kind

else:
    import fcntl

    def _path_of(descriptor: int) -> str:
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return f"/proc/self/fd/{descriptor}"

    def lock(output: BinaryIO, exclusive: bool) -> bool:
        """False if another's lock is in the way."""
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(output, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def was_emptied() -> bool:
        """Whether the shell opened it with > and not with >>."""
        return not fcntl.fcntl(sys.stdout.fileno(), fcntl.F_GETFL) & os.O_APPEND


def reopen() -> BinaryIO | None:
    """For reading, which the shell's descriptor does not allow. None unless it is a file."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(descriptor := sys.stdout.fileno()).st_mode):
            return open(_path_of(descriptor), "rb")
    return None
