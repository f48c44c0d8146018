"""Step engines on a thread of their own for as long as coroutines wait for them. Several engines take turns."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from qwen_runtime.engine.engine import Engine
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.engine.work import Work, first_error, have_ended
from qwen_runtime.errors import QwenOnnxError


class _Listener:
    def __init__(self, engine: Engine, works: Sequence[Work], has_news: Callable[[], bool]) -> None:
        self.engine, self.works, self._has_news = engine, works, has_news
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._event = asyncio.Event()
        self.was_cut_short = False

    async def news(self) -> None:
        self._task = asyncio.current_task()  # a stream may be handed from one task to another
        await self._event.wait()
        self._event.clear()
        if self.was_cut_short:
            raise QwenOnnxError("this stream's request ended when the task that was reading it was cancelled")

    def is_abandoned(self) -> bool:
        """A task that is cancelled between two reads of a stream does not close it."""
        return self._loop.is_closed() or (self._task is not None and self._task.cancelled())

    def wake(self) -> None:
        if self._has_news():
            with suppress(RuntimeError):  # its loop is closed
                self._loop.call_soon_threadsafe(self._event.set)


class Driver:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close a stream while it is held
        self._listeners: dict[_Listener, None] = {}
        self._left: set[Engine] = set()  # by a listener, whose requests may still hold places
        self._thread: threading.Thread | None = None

    async def finish(self, engine: Engine, works: Sequence[Work]) -> None:
        with self._listening(_Listener(engine, works, lambda: have_ended(works))) as listener:
            await listener.news()
        if error := first_error(works):
            raise error

    async def pieces(
        self, engine: Engine, requests: Sequence[Request]
    ) -> AsyncGenerator[tuple[int, list[Piece], bool], None]:
        """Yields a request's index, its new pieces, and whether they are its last."""
        unfinished, given = dict(enumerate(requests)), [0] * len(requests)

        def has_news() -> bool:
            return any(
                each.finish_reason or len(each.transcript.pieces) > n for each, n in zip(requests, given, strict=True)
            )

        with self._listening(_Listener(engine, requests, has_news)) as listener:
            while unfinished:
                await listener.news()
                for index, request in list(unfinished.items()):
                    last = request.finish_reason is not None  # read before the pieces, as it is set after them
                    fresh = request.transcript.pieces[given[index] :]
                    given[index] += len(fresh)
                    if request.error is not None:
                        raise request.error
                    if last:
                        del unfinished[index]
                    if fresh or last:
                        yield index, fresh, last

    @contextmanager
    def _listening(self, listener: _Listener) -> Iterator[_Listener]:
        try:
            for work in listener.works:
                listener.engine.submit(work)
            with self._lock:
                self._listeners[listener] = None
                self._start()
            yield listener
        finally:
            self._drop(listener)

    def _drop(self, listener: _Listener) -> None:
        for work in listener.works:
            work.cancel()
        with self._lock:
            self._listeners.pop(listener, None)
            if any(work.finish_reason == "cancelled" for work in listener.works):
                self._left.add(listener.engine)
                self._start()

    def _start(self) -> None:
        if self._thread is None or not self._thread.is_alive():  # as it is not in a forked child
            self._thread = threading.Thread(target=self._run, name="qwen-onnx")
            self._thread.start()

    def _run(self) -> None:
        while True:
            with self._lock:
                listeners = list(self._listeners)
                for listener in listeners:
                    if listener.is_abandoned():
                        listener.was_cut_short = not have_ended(listener.works)
                        self._drop(listener)
                busy = {listener.engine for listener in listeners if not have_ended(listener.works)}
                for listener in listeners:  # after that, so that none can end unheard
                    listener.wake()
                left, self._left = self._left, set()
                if not busy and not left:
                    self._thread = None
                    return
            for engine in busy | left:
                try:
                    if engine in left:
                        engine.sweep()
                    if engine in busy:
                        engine.step()
                except Exception as error:
                    for work in (work for each in listeners if each.engine is engine for work in each.works):
                        work.fail(error)
