"""Errors in the shape of the API that was called."""

import asyncio
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from qwen_runtime.errors import ContextFullError, InputError, QwenOnnxError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_anthropic(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"] or b"anthropic-version" in dict(scope["headers"])


class Problem(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, self.message = status, message[:1000].encode(errors="replace").decode()
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": self.message, "type": kind, "param": param, "code": code}}
        kind = _ANTHROPIC_TYPES.get(status, kind)
        self.anthropic_body: dict[str, Any] = {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, scope: Scope) -> JSONResponse:
        body = self.anthropic_body if is_anthropic(scope) else self.body
        return JSONResponse(body, self.status, _HEADERS.get(self.status))

    @staticmethod
    def of(error: BaseException) -> "Problem":
        if isinstance(error, Problem):
            return error
        if isinstance(error, asyncio.CancelledError):
            return Problem(503, "the server shut down before this request ended; send it again", code="shutting_down")
        if isinstance(error, HTTPException):
            words = "there is no such route; most begin with /v1, so check the base URL"
            return Problem(error.status_code, words if error.status_code == 404 else error.detail)
        if isinstance(error, ValidationError):
            first = max(error.errors(), key=lambda item: len(item["loc"]))  # of a union's branches, the closest
            place = [str(part) for part in first["loc"]]
            return Problem(400, f"{'.'.join(place) or 'body'}: {first['msg']}", place[0] if place else None)
        if isinstance(error, ContextFullError) and error.context:
            return _too_long(error.tokens, error.context)
        if isinstance(error, ContextFullError):
            problem = Problem(400, str(error), code="context_length_exceeded")
            problem.anthropic_body["error"]["message"] = f"prompt is too long: {problem.message}"
            return problem
        if isinstance(error, InputError):
            return Problem(400, str(error))
        logging.getLogger("qwen_runtime").error("a request failed", exc_info=error)
        return Problem(500, str(error) if isinstance(error, QwenOnnxError) else "internal error; see the server's log")


def _too_long(tokens: int, context: int) -> Problem:
    """In each API's own words, which agents match to know that they must compact, and by how much."""
    words = f"This model's maximum context length is {context} tokens. However, your messages resulted in {tokens}"
    problem = Problem(400, f"{words} tokens, which leaves no room to answer.", code="context_length_exceeded")
    problem.anthropic_body["error"]["message"] = f"prompt is too long: {tokens} tokens > {context - 1} maximum"
    return problem


def refusal(place: str, reason: str) -> Problem:
    return Problem(400, f"{place}: {reason}", place.partition(".")[0])
