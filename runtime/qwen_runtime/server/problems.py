"""Errors in OpenAI's shape."""

import asyncio
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from qwen_runtime.errors import ContextFullError, InputError, QwenOnnxError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Problem(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {
                "message": message[:1000].encode(errors="replace").decode(),
                "type": kind,
                "param": param,
                "code": code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))

    @staticmethod
    def of(error: BaseException) -> "Problem":
        if isinstance(error, Problem):
            return error
        if isinstance(error, asyncio.CancelledError):
            return Problem(503, "the server shut down before this request ended; send it again", code="shutting_down")
        if isinstance(error, HTTPException):
            return Problem(error.status_code, error.detail)
        if isinstance(error, ValidationError):
            first = max(error.errors(), key=lambda item: len(item["loc"]))  # of a union's branches, the closest
            reason = "this parameter is not supported" if first["type"] == "none_required" else first["msg"]
            place = [str(part) for part in first["loc"]]
            return Problem(400, f"{'.'.join(place) or 'body'}: {reason}", place[0] if place else None)
        if isinstance(error, InputError):
            return Problem(
                400, str(error), code="context_length_exceeded" if isinstance(error, ContextFullError) else None
            )
        logging.getLogger("qwen_runtime").error("a request failed", exc_info=error)
        return Problem(500, str(error) if isinstance(error, QwenOnnxError) else "internal error; see the server's log")
