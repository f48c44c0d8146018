"""Let threads take turns, in a way that no Ctrl-C can jam."""

import threading
from collections.abc import Callable


class Turns:
    """Each turn has a lock of its own, so a thread waits for the end of one turn, and never for the next one too.

    Only bare locks in `with` are used: a Condition is Python code, and can be interrupted before it lets go.
    """

    def __init__(self) -> None:
        self._choosing = threading.RLock()  # the garbage collector may close a stream while it is held
        self._current = threading.Lock()

    @property
    def is_taken(self) -> bool:
        return self._current.locked()

    def attempt(self, action: Callable[[], object], wait: bool = True) -> bool:
        """Do it, unless it is another's turn. Then return False, at the end of that turn or at once."""
        mine = threading.Lock()
        with mine:
            with self._choosing:
                if not self._current.locked():
                    self._current = mine
                current = self._current
            if current is mine:
                action()
                return True
        if wait:
            with current:
                pass
        return False

    def take(self, action: Callable[[], object]) -> None:
        while not self.attempt(action):
            pass
