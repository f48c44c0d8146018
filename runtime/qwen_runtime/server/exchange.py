"""One generating HTTP request, from its parsed body to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, count, arrived_at = self._service, len(self._prompts) * self._per_prompt, time.perf_counter()
        if count > service.limit:
            raise Problem(400, f"this asks for {count} choices, and the limit is {service.limit}", "n")
        if service.admitted + count > service.limit:
            raise Problem(429, f"the queue is full at {service.limit} requests; try again", code="queue_full")
        service.admitted += count
        watcher = None
        try:
            self._requests = await asyncio.to_thread(self._prepare)
            watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
            if self._body.stream:
                async with aclosing(self._events()) as events:
                    headers = {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, headers=headers, media_type="text/event-stream").stream_response(
                        send
                    )
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        finally:
            if watcher is not None:
                watcher.cancel()
            service.driver.cancel(self._requests)
            service.admitted -= count
            for request in self._requests:
                service.metrics.count(request, arrived_at)

    def _prepare(self) -> list[Request]:
        """Tokenize and compile: too slow for the event loop."""
        model, requests = self._service.model, []
        for prompt in self._prompts:
            for choice in range(self._per_prompt):
                options = self._body.options(choice)
                asked = options["max_new_tokens"]
                default = model.context if self._kind is ChatChoice else _COMPLETION_TOKENS
                request = model.request(prompt, options | {"max_new_tokens": asked or default})
                if asked and request.prompt_tokens + asked > model.context:
                    raise ContextFullError(
                        f"{request.prompt_tokens} prompt + {asked} new tokens exceed the context of {model.context}"
                    )
                request.logprobs = self._body.alternatives()
                if request.logprobs is not None:
                    model.grammars.vocabulary.decode_bytes([])  # build it here
                requests.append(request)
        return requests

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.driver.cancel(self._requests)

    def _choices(self) -> list[Choice]:
        return [self._kind(self._service.model, index, request) for index, request in enumerate(self._requests)]

    async def _whole(self) -> Json:
        collected: list[list[Piece]] = [[] for _ in self._requests]
        async with aclosing(self._service.driver.pieces(self._requests)) as news:
            async for index, pieces, _ in news:
                collected[index] += pieces
        choices = [choice.whole(pieces) for choice, pieces in zip(self._choices(), collected, strict=True)]
        return self._envelope | {"choices": choices, "usage": usage(self._requests, self._per_prompt)}

    async def _events(self) -> AsyncGenerator[str, None]:
        choices, options = self._choices(), self._body.stream_options
        extra: Json = {"usage": None} if options and options.include_usage else {}
        try:
            async with aclosing(self._service.driver.pieces(self._requests)) as news:
                async for index, pieces, last in news:
                    yield _event(self._envelope | {"choices": [choices[index].chunk(pieces, last)]} | extra)
        except Exception as error:  # the status line has gone, so the error travels as an event
            yield _event(self._service.report(error).body)
            return
        if extra:
            yield _event(self._envelope | {"choices": [], "usage": usage(self._requests, self._per_prompt)})
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
