"""Read a request's body, within its limits, and parse it."""

import asyncio
import re
from typing import TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from qwen_runtime.server.admission import Ticket
from qwen_runtime.server.fields import Body
from qwen_runtime.server.problems import Problem

AnyBody = TypeVar("AnyBody", bound=Body)

_SMALL_BYTES = 2**20  # a body of no stated length is counted as this, and past it as the largest that is allowed
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)  # its group is half of a pair


async def read_body(request: Request, ticket: Ticket, limit: int, stall_seconds: float) -> bytearray:
    too_large = Problem(413, f"the request body is over the limit of {limit} bytes", code="request_too_large")
    if (counted := int(request.headers.get("content-length", min(limit, _SMALL_BYTES)))) > limit:
        raise too_large
    await ticket.wait_for_body(counted)
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), stall_seconds):
            body += chunk
            if len(body) > limit:
                raise too_large
            if len(body) > counted:
                ticket.shrink_body(0)  # or such requests could all wait for each other
                await ticket.wait_for_body(counted := limit)
    except ClientDisconnect as error:
        raise Problem(400, "the client left before the body was complete") from error
    except TimeoutError as error:
        raise Problem(408, f"no more of the request's body came for {stall_seconds} seconds") from error
    ticket.shrink_body(len(body))
    return body


def parse_body(kind: type[AnyBody], body: bytearray) -> AnyBody:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        if not (kind.has_history and error.errors(include_input=False)[0]["type"] == "json_invalid"):
            raise
    # A client that cuts text by UTF-16 units can leave half of an emoji, which it then sends with every later turn.
    return kind.model_validate_json(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body))
