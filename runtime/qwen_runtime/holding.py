"""Memory that is held: counted by a front before it is taken, without the layers between knowing, and given back."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

# It is told a purpose and its bytes, perhaps more than once, and raises if there is no room.
holder = ContextVar[Callable[[str, int], None] | None]("holder", default=None)


def hold(purpose: str, size: int) -> None:
    """Call this before the memory is taken."""
    if count := holder.get():
        count(purpose, size)


def return_freed_memory() -> None:
    """glibc keeps what has been freed, until it is asked."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
