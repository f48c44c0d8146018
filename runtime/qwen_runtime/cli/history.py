"""What was typed in earlier chats. A file that fails costs the chat nothing but that."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prompt_toolkit.history import FileHistory


class ChatHistory(FileHistory):
    """With an empty name, or after a failure, it lasts for this chat only."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._name, self._problem = name, ""

    def take_problem(self) -> str:
        """Why the file was given up: once, and else empty."""
        problem, self._problem = self._problem, ""
        return problem

    def load_history_strings(self) -> Iterable[str]:
        with self._giving_up_on_failure():
            if os.path.isfile(self._name):  # a device might never end
                return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if self._name:
            with self._giving_up_on_failure():
                Path(self._name).parent.mkdir(parents=True, exist_ok=True)
                os.close(os.open(self._name, os.O_WRONLY | os.O_CREAT, 0o600))
                super().store_string(string.encode(errors="replace").decode())

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._name, self._problem = "", f"{self._name}: {error.strerror}"
