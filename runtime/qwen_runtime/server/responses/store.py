"""Past responses, in memory, for previous_response_id. The least recently used go first."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from qwen_runtime.holding import hold
from qwen_runtime.server.fields import Json
from qwen_runtime.server.problems import Problem

MAX_RESPONSES = 1000
LARGEST_BODIES = 16  # what the store can hold, in requests of the largest size


@dataclass(eq=False)
class Turn:
    """What one response added to its conversation. It stays for as long as any later turn of that does."""

    before: "Turn | None"
    inputs: str  # as JSON
    response: str = ""
    output_ids: frozenset[str] = frozenset()
    users: int = 0

    @property
    def size(self) -> int:
        return len(self.inputs) + len(self.response)

    def lineage(self) -> Iterator["Turn"]:
        """From itself back to the first."""
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.before

    def conversation(self) -> list[Json]:
        """Every item, up to its own output."""
        turns = [*self.lineage()][::-1]
        hold("earlier turns", 2 * sum(turn.size for turn in turns))  # as they are parsed, and as their images decode
        return [item for turn in turns for item in (*json.loads(turn.inputs), *json.loads(turn.response)["output"])]


class Store:
    def __init__(self, max_body_bytes: int) -> None:
        self._limit, self._bytes = max(2**26, LARGEST_BODIES * max_body_bytes), 0
        self._turns: OrderedDict[str, Turn] = OrderedDict()
        self._lock = threading.Lock()

    def begin(self, before: Turn | None, inputs: list[Json]) -> Turn:
        """Refuses one that could not be kept, before it is answered."""
        turn = Turn(before, json.dumps(inputs))
        if sum(each.size for each in turn.lineage()) > self._limit:
            words = f"this conversation is over the {self._limit} bytes that can be stored"
            raise Problem(400, f"{words}; start another, or send store: false", "store", "context_length_exceeded")
        return turn

    def put(self, turn: Turn, response: Json) -> None:
        turn.response, turn.output_ids = json.dumps(response), frozenset(item["id"] for item in response["output"])
        with self._lock:
            self._turns[response["id"]] = turn
            self._retain(turn)
            while len(self._turns) > MAX_RESPONSES or (self._bytes > self._limit and len(self._turns) > 1):
                self._release(self._turns.popitem(last=False)[1])

    def get(self, name: str) -> Turn:
        with self._lock:
            if name not in self._turns:
                raise _missing(name)
            self._turns.move_to_end(name)
            return self._turns[name]

    def response(self, name: str) -> Json:
        response: Json = json.loads(self.get(name).response)
        return response

    def item(self, name: str) -> Json:
        with self._lock:
            holder = next((key for key, turn in self._turns.items() if name in turn.output_ids), name)
        found: list[Json] = [item for item in self.response(holder)["output"] if item["id"] == name]
        if not found:
            raise _missing(name)
        return found[0]

    def delete(self, name: str) -> None:
        with self._lock:
            if name not in self._turns:
                raise _missing(name)
            self._release(self._turns.pop(name))

    def _retain(self, last: Turn) -> None:
        for turn in last.lineage():
            turn.users += 1
            if turn.users > 1:
                return
            self._bytes += turn.size

    def _release(self, last: Turn) -> None:
        for turn in last.lineage():
            turn.users -= 1
            if turn.users:
                return
            self._bytes -= turn.size


def _missing(name: str) -> Problem:
    words = f"{name!r:.80} is not stored: only the latest responses are, until a restart; send the whole conversation"
    return Problem(404, words, "previous_response_id", "previous_response_not_found")
