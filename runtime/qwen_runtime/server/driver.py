"""Step the engine on one thread, and wake the event loop's handlers as their tokens come."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from qwen_runtime.engine.loop import Engine
from qwen_runtime.engine.request import Piece, Request


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._work = threading.Event()
        self._stopping = False
        self._thread: threading.Thread | None = None
        self._listeners: dict[asyncio.Event, list[Request]] = {}

    @property
    def alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._work.set()
            await asyncio.to_thread(self._thread.join)

    def cancel(self, requests: list[Request]) -> None:
        for request in requests:
            request.cancel()
        self._work.set()
        self._wake()

    async def pieces(self, requests: list[Request]) -> AsyncGenerator[tuple[int, list[Piece], bool], None]:
        """Run requests. Yields a request's index, its new pieces, and whether they are its last."""
        news = asyncio.Event()
        self._listeners[news] = requests
        try:
            for request in requests:
                self._engine.submit(request)
            self._work.set()
            unfinished = dict(enumerate(requests))
            while unfinished:
                await news.wait()
                news.clear()
                for index, request in list(unfinished.items()):
                    last = request.finish_reason is not None  # read before the pieces, as it is set after them
                    fresh = [request.pieces.popleft() for _ in range(len(request.pieces))]
                    if request.error is not None:
                        raise request.error
                    if last:
                        del unfinished[index]
                    if fresh or last:
                        yield index, fresh, last
        finally:
            del self._listeners[news]
            self.cancel(requests)

    def _wake(self) -> None:
        for news, requests in self._listeners.items():
            if any(request.pieces or request.finish_reason for request in requests):
                news.set()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = self._engine.scheduler
        while self._work.wait() and not self._stopping:
            self._work.clear()
            while (scheduler.waiting or scheduler.running) and not self._stopping:
                self._engine.step()
                loop.call_soon_threadsafe(self._wake)
