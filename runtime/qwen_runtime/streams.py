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


class _Record:
    """Kept apart from a stream, whose generator would otherwise refer to it and outlive its last user."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.result: Result | None = None

    def final(self) -> Result:
        if self.result is None:
            raise QwenOnnxError("a stream has a result only once it has been read to its end, or closed after a piece")
        return self.result


class Stream(Generator[Item, None, None]):
    """Closing it cancels its request."""

    def __init__(self, model: LoadedModel, request: Request, items_of: Callable[[Piece], Iterable[Item]]) -> None:
        self._record = record = _Record()

        def items() -> Generator[Item, None, None]:
            try:
                with closing(model.engine.pieces(request)) as pieces:
                    for piece in pieces:
                        record.pieces.append(piece)
                        yield from items_of(piece)
            finally:
                record.result = result_of(request, record.pieces)

        self._items = items()

    @property
    def result(self) -> Result:
        return self._record.final()

    def send(self, value: None) -> Item:
        return self._items.send(value)

    def throw(self, *error: Any) -> Item:
        return self._items.throw(*error)

    def close(self) -> None:
        self._items.close()


class AsyncStream(AsyncGenerator[Item, None]):
    """Closing it, or cancelling the task that reads it, cancels its request."""

    def __init__(
        self,
        model: LoadedModel,
        driver: Driver,
        prepare: Callable[[], Request],
        items_of: Callable[[Piece], Iterable[Item]],
    ) -> None:
        self._record = record = _Record()

        async def items() -> AsyncGenerator[Item, None]:
            request = await asyncio.to_thread(prepare)
            try:
                async with aclosing(driver.pieces(model.engine, [request])) as news:
                    async for _, pieces, _ in news:
                        for piece in pieces:
                            record.pieces.append(piece)
                            for item in items_of(piece):
                                yield item
            finally:
                record.result = result_of(request, record.pieces)

        self._items = items()

    @property
    def result(self) -> Result:
        return self._record.final()

    async def asend(self, value: None) -> Item:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> Item:
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        await self._items.aclose()
