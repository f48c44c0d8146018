"""Generators that can also give their Result."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing, closing
from typing import Any, TypeVar

from qwen_runtime.engine.driver import Driver
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.result import Result, result_of

Item = TypeVar("Item")
ItemsOf = Callable[[Piece], Iterable[Item]]


class _HasResult:
    # A stream's generator is handed this list. If it referred to the stream, that would outlive its last user.
    _results: list[Result]

    @property
    def result(self) -> Result:
        if not self._results:
            raise QwenOnnxError("a stream has a result only once it has been read to its end, or closed after a piece")
        return self._results[0]


class Stream(_HasResult, Generator[Item, None, None]):
    """Closing it cancels its request."""

    def __init__(self, model: LoadedModel, request: Request, items_of: ItemsOf[Item]) -> None:
        def items(results: list[Result]) -> Generator[Item, None, None]:
            read = 0  # the request may be further on
            try:
                with closing(model.engine.pieces(request)) as pieces:
                    for piece in pieces:
                        read += 1
                        yield from items_of(piece)
            finally:
                results.append(result_of(request, read))

        self._results = []
        self._items = items(self._results)

    def send(self, value: None) -> Item:
        return self._items.send(value)

    def throw(self, *error: Any) -> Item:
        return self._items.throw(*error)

    def close(self) -> None:
        self._items.close()


class AsyncStream(_HasResult, AsyncGenerator[Item, None]):
    """Closing it, or cancelling the task that reads it, cancels its request."""

    def __init__(
        self, model: LoadedModel, driver: Driver, make: Callable[[], Request], items_of: ItemsOf[Item]
    ) -> None:
        async def items(results: list[Result]) -> AsyncGenerator[Item, None]:
            request, read = await asyncio.to_thread(make), 0
            try:
                async with aclosing(driver.pieces(model.engine, [request])) as news:
                    async for _, pieces, _ in news:
                        for piece in pieces:
                            read += 1
                            for item in items_of(piece):
                                yield item
            finally:
                results.append(result_of(request, read))

        self._results = []
        self._items = items(self._results)

    async def asend(self, value: None) -> Item:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> Item:
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        await self._items.aclose()
