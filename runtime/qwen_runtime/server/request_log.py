"""One log line for each request, without its text, and one for each thing that requests ask in vain."""

import logging
import os
import queue
import threading
import time
from contextlib import suppress
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

SUMMARY = "qwen_onnx.summary"  # in a request's scope: more fields for its line
_BACKLOG = _MOST_NOTES = 1000  # lines

_log = logging.getLogger("qwen_runtime.requests")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status, started = 500, time.perf_counter()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            fields = "".join(f" {name}={value}" for name, value in scope.get(SUMMARY, {}).items())
            seconds = time.perf_counter() - started
            _log.info("%s %s %d %.3fs%s", scope["method"], quote(scope["path"][:100]), status, seconds, fields)


class Notes:
    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell_once(self, line: str) -> None:
        if line not in self._told and len(self._told) < _MOST_NOTES:
            self._told.add(line)
            _log.warning("%s", line)


def log_to_standard_error() -> None:
    handler = _NeverBlocking()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False


class _NeverBlocking(logging.Handler):
    """Standard error may be a pipe that nobody reads. Then lines are dropped, and the server goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.Queue[str](_BACKLOG)
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record) + "\n")

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                os.write(2, self._lines.get().encode(errors="replace"))  # past sys.stderr, whose lock exit waits for
