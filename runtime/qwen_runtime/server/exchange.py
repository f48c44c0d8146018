"""One HTTP request that uses a model, from its first byte to its last, in any protocol."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from contextvars import copy_context
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from qwen_runtime.holding import holder
from qwen_runtime.server.admission import Ticket
from qwen_runtime.server.call import Call
from qwen_runtime.server.fields import Body
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.reading import parse_body, read_body
from qwen_runtime.server.request_log import SUMMARY
from qwen_runtime.server.service import Service

HEARTBEAT_SECONDS = 15


class Exchange(Response):
    """Does its work while it is being sent, so that one `finally` covers every way in which it can end."""

    def __init__(self, service: Service, kind: type[Body], call_of: Callable[[Any], Call]) -> None:
        super().__init__()
        self._service, self._kind, self._call_of = service, kind, call_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admission.ticket() as ticket:
            await self._read(Request(scope, receive), ticket)
            scope[SUMMARY] = {"model": self._name}
            ticket.take_places(self._call.places)
            await self._answer(scope, receive, send, ticket)

    async def _read(self, request: Request, ticket: Ticket) -> None:
        service = self._service
        try:
            content = await read_body(request, ticket, service.max_body_bytes, service.settings.stall_seconds)
        except asyncio.CancelledError as error:  # the time for draining is over
            raise Problem.of(error) from error
        body = parse_body(self._kind, content)
        for line in body.ignored():
            service.notes.tell_once(line)
        self._call = self._call_of(body)
        self._name = service.choose(body.model, self._call.task)
        self._model = service.models[self._name]

    async def _answer(self, scope: Scope, receive: Receive, send: Send, ticket: Ticket) -> None:
        service, call, arrived_at = self._service, self._call, time.perf_counter()
        watcher, loop, context = None, asyncio.get_running_loop(), copy_context()
        context.run(holder.set, ticket.hold)
        try:
            await loop.run_in_executor(service.preparers, context.run, call.prepare, self._model, self._name)
            watcher, queued_at = asyncio.create_task(self._cancel_on_disconnect(receive)), time.perf_counter()
            if call.readings:
                await service.driver.finish(self._model.engine, call.readings)
            if watcher.done():
                raise Problem(499, "the client left")
            if call.streamed:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        except asyncio.CancelledError as error:  # the time for draining is over
            await service.report(error, self._name).response(scope)(scope, receive, send)
        finally:
            if watcher is not None:
                watcher.cancel()
                self._cancel()
                self._account(scope, arrived_at, queued_at)

    async def _whole(self) -> Response:
        service, call = self._service, self._call
        async with aclosing(service.driver.pieces(self._model.engine, call.requests)) as news:
            async for _ in news:  # unlike driver.finish, this ends at the first request that fails
                pass
        # Off the event loop, since embeddings and logprobs make a lot of JSON.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(service.preparers, lambda: JSONResponse(call.whole()))

    async def _stream(self, send: Send) -> None:
        is_silent = False

        async def send_in_time(message: Message) -> None:
            nonlocal is_silent
            is_silent = is_silent and not message.get("body")
            async with asyncio.timeout(self._service.settings.stall_seconds):
                await send(message)

        async def beat() -> None:
            nonlocal is_silent
            with suppress(TimeoutError):
                while True:
                    is_silent = True
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                    if is_silent and (body := "".join(self._call.heartbeat()).encode()):
                        await send_in_time({"type": "http.response.body", "body": body, "more_body": True})

        # Returning with the response unfinished closes the connection.
        with suppress(TimeoutError, asyncio.CancelledError):
            async with aclosing(self._events(beat)) as events:
                response = StreamingResponse(
                    events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
                )
                await response.stream_response(send_in_time)

    async def _events(self, beat: Callable[[], Coroutine[None, None, None]]) -> AsyncGenerator[str, None]:
        call = self._call
        yield "".join(call.opening())
        beating = asyncio.create_task(beat())
        try:
            async with aclosing(self._service.driver.pieces(self._model.engine, call.requests)) as news:
                async for index, pieces, last in news:
                    yield "".join(call.events(index, pieces, last))
        except (Exception, asyncio.CancelledError) as error:  # the status line has gone, so this goes as an event
            ending = call.failure(self._service.report(error, self._name))
        else:
            ending = "".join(call.closing())
        finally:
            beating.cancel()
        yield ending

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        for work in [*self._call.readings, *self._call.requests]:
            work.cancel()

    def _account(self, scope: Scope, arrived_at: float, queued_at: float) -> None:
        metrics, readings, requests = self._service.metrics, self._call.readings, self._call.requests
        for request in requests:
            metrics.count(self._name, request, arrived_at, queued_at)
        if readings and not requests:
            metrics.count_readings(self._name, readings, queued_at)
        works = requests or readings
        scope[SUMMARY] |= {
            "prompt": sum(work.prompt_tokens for work in works),
            "cached": sum(work.cached_tokens for work in works),
            "generated": sum(len(request.generated) for request in requests),
            "finish": ",".join(sorted({str(work.finish_reason) for work in works})) or "-",
        }
