"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.server.call import Call
from qwen_runtime.server.completions.bodies import ChatBody, CompletionBody
from qwen_runtime.server.completions.call import ChoicesCall
from qwen_runtime.server.exchange import Exchange
from qwen_runtime.server.fields import Body, Json
from qwen_runtime.server.messages.body import CountBody, MessagesBody
from qwen_runtime.server.messages.call import CountCall, MessagesCall
from qwen_runtime.server.problems import Problem, is_anthropic
from qwen_runtime.server.request_log import SUMMARY, RequestLog
from qwen_runtime.server.responses.body import ResponsesBody
from qwen_runtime.server.responses.call import ResponsesCall
from qwen_runtime.server.responses.store import Store
from qwen_runtime.server.retrieval import EmbeddingsBody, EmbeddingsCall, RerankBody, RerankCall
from qwen_runtime.server.service import Service
from qwen_runtime.server.settings import Settings
from qwen_runtime.server.strangers import RefuseStrangers
from qwen_runtime.server.tokens import DetokenizeBody, TokenizeBody, TokensCall, tokenizer_info

_READING = ["GET", "HEAD"]


def create_app(settings: Settings) -> FastAPI:
    service, key = Service(settings), settings.key
    app = FastAPI(description=service.describe(), openapi_url=None)

    async def authorize(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if key and not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
            raise Problem(401, "the API key is missing or wrong", code="invalid_api_key")

    @app.api_route("/health", methods=_READING)
    async def health() -> Response:
        if any(model.engine.watch and model.engine.watch.changed for model in service.models.values()):
            return JSONResponse({"status": "the weights were overwritten"}, 503)
        return JSONResponse({"status": "ok"})

    async def on_error(request: Request, error: Exception) -> Response:
        return service.report(error, request.scope.get(SUMMARY, {}).get("model", "")).response(request.scope)

    for kind in (Problem, QwenOnnxError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    for router in (_working_routes(service), _describing_routes(service)):
        app.include_router(router, dependencies=[Depends(authorize)])
    if settings.origins:
        app.add_middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RefuseStrangers, origins=settings.origins, hosts=settings.hosts)
    app.add_middleware(RequestLog)
    return app


def _working_routes(service: Service) -> APIRouter:
    router, store = APIRouter(), Store(service.max_body_bytes)
    protocols: dict[str, tuple[type[Body], Callable[[Any], Call]]] = {
        "/v1/chat/completions": (ChatBody, ChoicesCall),
        "/v1/completions": (CompletionBody, ChoicesCall),
        "/v1/responses": (ResponsesBody, partial(ResponsesCall, store=store)),
        "/v1/messages": (MessagesBody, MessagesCall),
        "/v1/messages/count_tokens": (CountBody, CountCall),
        "/v1/embeddings": (EmbeddingsBody, EmbeddingsCall),
        **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], (RerankBody, RerankCall)),
        "/tokenize": (TokenizeBody, TokensCall),
        "/detokenize": (DetokenizeBody, TokensCall),
    }

    def handler(kind: type[Body], call_of: Callable[[Any], Call]) -> Callable[[], Awaitable[Response]]:
        async def handle() -> Response:
            return Exchange(service, kind, call_of)

        return handle

    for path, protocol in protocols.items():
        router.post(path)(handler(*protocol))

    @router.api_route("/v1/responses/{name}", methods=_READING)
    async def stored_response(name: str) -> Json:
        return store.response(name)

    @router.delete("/v1/responses/{name}")
    async def delete_response(name: str) -> Json:
        store.delete(name)
        return {"id": name, "object": "response", "deleted": True}

    return router


def _describing_routes(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def card(request: Request, name: str) -> Json:
        if is_anthropic(request.scope):
            created = datetime.fromtimestamp(started, UTC).isoformat()
            return {"id": name, "type": "model", "display_name": name, "created_at": created}
        own = {"task": service.models[name].info.task, "max_model_len": service.models[name].context}
        return {"id": name, "object": "model", "created": started, "owned_by": "qwen-onnx"} | own

    @router.api_route("/v1/models", methods=_READING)
    async def models(request: Request) -> Json:
        return {"object": "list", "data": [card(request, name) for name in service.models], "has_more": False}

    @router.api_route("/v1/models/{name:path}", methods=_READING)
    async def one_model(request: Request, name: str) -> Json:
        return card(request, service.check_name(name))

    @router.api_route("/tokenizer_info", methods=_READING)
    async def tokenizer(model: str | None = None) -> Json:
        return tokenizer_info(service.models[service.choose(model)])

    @router.api_route("/metrics", methods=_READING)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
