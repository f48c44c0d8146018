"""What a protocol tells the core about one HTTP request: the work to do, and how to put the answer."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.engine.work import Work
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.fields import Json
from qwen_runtime.server.problems import Problem


class Call(ABC):
    task: Task | None = Task.GENERATE  # of the model that answers, if none is named
    streamed = False
    places = 1  # that it takes in the queue
    readings: Sequence[Work] = ()  # these run first
    requests: Sequence[Request] = ()

    @abstractmethod
    def prepare(self, model: LoadedModel, name: str) -> None:
        """Set the readings and requests. It runs off the event loop, so it may be slow."""

    @abstractmethod
    def whole(self) -> Json:
        """The answer that is not streamed, once all its work has ended."""

    def opening(self) -> Iterable[str]:
        """A stream's first events."""
        return ()

    def events(self, index: int, pieces: list[Piece], last: bool) -> Iterable[str]:
        """For one request's next pieces."""
        return ()

    def heartbeat(self) -> Iterable[str]:
        """An event that changes nothing. Agents hang up on a silent stream, and a comment does not count."""
        return ()

    def closing(self) -> Iterable[str]:
        return ()

    def failure(self, problem: Problem) -> str:
        """The event that ends a stream that has failed."""
        return event(problem.body)


def event(data: Json, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
