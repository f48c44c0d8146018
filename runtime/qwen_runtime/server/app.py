"""The routes."""

import asyncio
import hmac
import time

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.server.answers import Json
from qwen_runtime.server.exchange import Exchange, Service
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.schemas import Body, ChatBody, CompletionBody
from qwen_runtime.server.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    service = Service(settings)
    model, key = service.model, settings.key
    megabytes = model.engine.backend.cache_bytes >> 20
    description = (
        f"serving {service.name}: {settings.slots} slots of {model.context} tokens, {megabytes} MiB of cache, "
        f"{model.info.kernels} kernels"
    )
    app = FastAPI(description=description, openapi_url=None, lifespan=lambda _: service.driver.running())
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "qwen-onnx"}

    async def authorize(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), key.encode())):
            raise Problem(401, "the API key is missing or wrong", code="invalid_api_key")

    def check_name(name: str | None) -> None:
        if name not in (None, service.name):
            raise Problem(404, f"there is no model {name!r}; this is {service.name!r}", "model", "model_not_found")

    async def generate(request: Request, kind: type[Body]) -> Response:
        body = kind.model_validate_json(await _read_body(request, settings.max_body_bytes))
        if settings.model_name:
            check_name(body.model)
        return Exchange(service, body)

    guarded = APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_name(name)
        return card

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if model.engine.watch and model.engine.watch.changed:
            return JSONResponse({"status": "the weights were overwritten"}, 503)
        return JSONResponse({"status": "ok"}) if service.driver.alive else JSONResponse({"status": "stopped"}, 503)

    async def on_error(_: Request, error: Exception) -> Response:
        return service.report(error).response()

    for kind in (Problem, QwenOnnxError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    app.include_router(guarded)
    return app


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = Problem(413, f"the request body is over the limit of {limit} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect as error:
        raise Problem(400, "the client left before the body was complete") from error
    except asyncio.CancelledError as error:  # the time for draining is over
        raise Problem.of(error) from error
    return bytes(body)
