"""Let a front count memory before it is taken, without the layers between knowing."""

from collections.abc import Callable
from contextvars import ContextVar

# It is told a purpose and its bytes, perhaps more than once, and raises if there is no room.
holder = ContextVar[Callable[[str, int], None] | None]("holder", default=None)


def hold(purpose: str, size: int) -> None:
    """Call this before the memory is taken."""
    if count := holder.get():
        count(purpose, size)
