"""Typed access to a JSON object, which remembers the keys that nobody asked for."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from qwen_runtime.errors import InputError


class JsonObject:
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self._values, self.origin = values, origin
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """The value, with null taken as absent."""
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not _is_number(value) or value != int(value) or value < least:
            self.refuse(key, f"must be a whole number, {least} or more")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value) or value <= 0:
            self.refuse(key, "must be a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "must be true or false")
        return value

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._read}

    def refuse(self, key: str, reason: str) -> NoReturn:
        found = f"is {self._values[key]!r:.120}" if key in self._values else "is missing"
        raise InputError(f"{self.origin}: {key} {found}: {reason}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
