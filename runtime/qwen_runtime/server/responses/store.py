"""Past responses, in memory, for previous_response_id. The least recently used go first."""

import json
import threading
from collections import OrderedDict

from qwen_runtime.server.fields import Json
from qwen_runtime.server.problems import Problem

MAX_RESPONSES = 1000
MAX_BYTES = 2**26


class Store:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[str, set[str]]] = OrderedDict()  # JSON, and its output's ids
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: list[Json]) -> None:
        """Each holds its whole conversation, so it outlives those before it."""
        text = json.dumps([response, inputs])
        with self._lock:
            self._entries[response["id"]] = text, {item["id"] for item in response["output"]}
            self._bytes += len(text)
            while len(self._entries) > MAX_RESPONSES or self._bytes > MAX_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1][0])

    def get(self, name: str) -> tuple[Json, list[Json]]:
        """The response, and all the items that it answered."""
        with self._lock:
            if name not in self._entries:
                raise _missing(name)
            self._entries.move_to_end(name)
            text = self._entries[name][0]
        response, inputs = json.loads(text)
        return response, inputs

    def item(self, name: str) -> Json:
        with self._lock:
            holder = next((key for key, (_, items) in self._entries.items() if name in items), name)
        found: list[Json] = [item for item in self.get(holder)[0]["output"] if item["id"] == name]
        if not found:
            raise _missing(name)
        return found[0]

    def delete(self, name: str) -> None:
        with self._lock:
            if name not in self._entries:
                raise _missing(name)
            self._bytes -= len(self._entries.pop(name)[0])


def _missing(name: str) -> Problem:
    words = f"{name!r:.80} is not stored: only the latest responses are, until a restart; send the whole conversation"
    return Problem(404, words, "previous_response_id", "previous_response_not_found")
