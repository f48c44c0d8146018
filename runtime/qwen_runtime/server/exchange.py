"""One generating HTTP request, from its parsed body to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from pathlib import Path

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.errors import ContextFullError
from qwen_runtime.format.modelfile import find_graph, read_metadata
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.answers import ChatChoice, Choice, Json, envelope, usage
from qwen_runtime.server.driver import Driver
from qwen_runtime.server.metrics import Metrics
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.schemas import Body, ChatBody
from qwen_runtime.server.settings import DEFAULT_CONTEXT, Settings

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


class Service:
    """What all exchanges share."""

    def __init__(self, settings: Settings) -> None:
        path = Path(settings.model)
        context = (
            min(DEFAULT_CONTEXT, read_metadata(find_graph(path)).max_positions)
            if settings.context is None
            else settings.context
        )
        self.model = LoadedModel(
            path,
            threads=settings.threads,
            device=settings.device,
            context=context,
            slots=settings.slots,
            cuda_graph=settings.cuda_graph,
            kernels=settings.kernels,
            cache_type=settings.cache_type,
            cache_bytes=settings.cache_bytes,
        )
        self.model.engine.preallocate()
        self.name = settings.model_name or path.stem
        self.driver = Driver(self.model.engine)
        self.metrics = Metrics(self.model.engine)
        self.limit = settings.slots + settings.max_queue
        self.admitted = 0
        self.stall_seconds = settings.stall_seconds
        self.preparers = ThreadPoolExecutor(self.limit)  # so that no request waits for another's preparation

    def report(self, error: BaseException) -> Problem:
        problem = Problem.of(error)
        self.metrics.refusals.labels(problem.status).inc()
        return problem


class Exchange(Response):
    """Does its work while it is being sent, so that one `finally` covers every way in which it can end."""

    def __init__(self, service: Service, body: Body) -> None:
        super().__init__()
        self._service, self._body = service, body
        self._kind = ChatChoice if isinstance(body, ChatBody) else Choice
        self._prompts, self._per_prompt = body.prompts(), body.n or 1
        self._envelope = envelope(self._kind, service.name, bool(body.stream))
        self._requests: list[Request] = []
        self._choices: list[Choice] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, count, arrived_at = self._service, len(self._prompts) * self._per_prompt, time.perf_counter()
        if count > service.limit:
            raise Problem(400, f"this asks for {count} choices, and the limit is {service.limit}", "n")
        if service.admitted + count > service.limit:
            raise Problem(429, f"the queue is full at {service.limit} requests; try again", code="queue_full")
        service.admitted += count
        watcher = None
        try:
            self._requests = await asyncio.get_running_loop().run_in_executor(service.preparers, self._prepare)
            watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
            if self._body.stream:
                await self._stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        except asyncio.CancelledError as error:  # the time for draining is over
            await service.report(error).response()(scope, receive, send)
        finally:
            if watcher is not None:
                watcher.cancel()
            service.driver.cancel(self._requests)
            service.admitted -= count
            for request in self._requests:
                service.metrics.count(request, arrived_at)

    def _prepare(self) -> list[Request]:
        """Tokenize and compile: too slow for the event loop."""
        model, options, requests = self._service.model, self._body.options(), []
        asked, alternatives = options["max_new_tokens"], self._body.alternatives()
        options["max_new_tokens"] = asked or (model.context if self._kind is ChatChoice else _COMPLETION_TOKENS)
        for prompt in self._prompts:
            requests += model.requests(prompt, options, self._per_prompt)
            if asked and (length := requests[-1].prompt_tokens) + asked > model.context:
                raise ContextFullError(f"{length} prompt + {asked} new tokens exceed the context of {model.context}")
        for request in requests:
            request.logprobs = alternatives
        self._choices = [self._kind(model, index, request) for index, request in enumerate(requests)]
        return requests

    async def _stream(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._service.stall_seconds):
                await send(message)

        # Returning with the response unfinished closes the connection.
        with suppress(TimeoutError, asyncio.CancelledError):
            async with aclosing(self._events()) as events:
                response = StreamingResponse(
                    events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
                )
                await response.stream_response(send_in_time)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.driver.cancel(self._requests)

    async def _whole(self) -> Json:
        collected: list[list[Piece]] = [[] for _ in self._requests]
        async with aclosing(self._service.driver.pieces(self._requests)) as news:
            async for index, pieces, _ in news:
                collected[index] += pieces
        choices = [choice.whole(pieces) for choice, pieces in zip(self._choices, collected, strict=True)]
        return self._envelope | {"choices": choices, "usage": usage(self._requests, self._per_prompt)}

    async def _events(self) -> AsyncGenerator[str, None]:
        choices, options = self._choices, self._body.stream_options
        extra: Json = {"usage": None} if options and options.include_usage else {}
        for opening in filter(None, (choice.opening() for choice in choices)):
            yield _event(self._envelope | {"choices": [opening]} | extra)
        try:
            async with aclosing(self._service.driver.pieces(self._requests)) as news:
                async for index, pieces, last in news:
                    yield _event(self._envelope | {"choices": [choices[index].chunk(pieces, last)]} | extra)
        except (Exception, asyncio.CancelledError) as error:  # the status line has gone, so this goes as an event
            yield _event(self._service.report(error).body)
            return
        if extra:
            yield _event(self._envelope | {"choices": [], "usage": usage(self._requests, self._per_prompt)})
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
