"""Generated pieces in the response shapes of the OpenAI API, streamed or whole."""

import codecs
import json
import time
import uuid
from typing import Any

from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.loaded import LoadedModel

Json = dict[str, Any]


class Choice:
    """One request's part of a /v1/completions answer."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LoadedModel, index: int, request: Request) -> None:
        self.model, self.index, self.request = model, index, request
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def chunk(self, pieces: list[Piece], last: bool) -> Json:
        body = self._chunk_body("".join(piece.text for piece in pieces), last)
        return self._wrap(body, pieces, last)

    def whole(self, pieces: list[Piece]) -> Json:
        return self._wrap(self._whole_body("".join(piece.text for piece in pieces)), pieces, last=True)

    def _chunk_body(self, text: str, last: bool) -> Json:
        return {"text": text}

    def _whole_body(self, text: str) -> Json:
        return {"text": text}

    def _finish_reason(self) -> str | None:
        return self.request.finish_reason

    def _wrap(self, body: Json, pieces: list[Piece], last: bool) -> Json:
        stop_ids = self.request.stop_ids
        wanted = self.request.logprobs is not None
        logprobs = self._logprobs([piece for piece in pieces if piece.token not in stop_ids]) if wanted else None
        return {
            "index": self.index,
            **body,
            "logprobs": logprobs,
            "finish_reason": self._finish_reason() if last else None,
        }

    def _logprobs(self, pieces: list[Piece]) -> Json:
        tokens = [self._token(piece.token, piece.logprob)["token"] for piece in pieces]
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(self.model.grammars.vocabulary.decode_bytes([piece.token])))
        # The sampled token is always listed. Reversed, so that of two ids with one spelling the likelier stands.
        top = [[(piece.token, piece.logprob), *reversed(piece.alternatives)] for piece in pieces]
        return {
            "tokens": tokens,
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": [{self._token(*pair)["token"]: pair[1] for pair in pairs} for pairs in top],
            "text_offset": offsets,
        }

    def _token(self, token: int, logprob: float | None) -> Json:
        data = self.model.grammars.vocabulary.decode_bytes([token])
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}


class ChatChoice(Choice):
    """One request's part of a /v1/chat/completions answer."""

    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: LoadedModel, index: int, request: Request) -> None:
        super().__init__(model, index, request)
        self._parser = request.reply_parser()
        self._calls = 0
        self._opened = False

    def _chunk_body(self, text: str, last: bool) -> Json:
        deltas = self._parser.push(text, last)
        calls = []
        for call in (delta.tool_call for delta in deltas if delta.tool_call):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            calls.append(
                {"index": self._calls, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
            )
            self._calls += 1
        fields = {
            "content": "".join(delta.content for delta in deltas),
            "reasoning_content": "".join(delta.reasoning for delta in deltas),
            "tool_calls": calls,
        }
        opening = {} if self._opened else {"role": "assistant", "content": ""}
        self._opened = True
        return {"delta": opening | {name: value for name, value in fields.items() if value}}

    def _whole_body(self, text: str) -> Json:
        message = self._chunk_body(text, last=True)["delta"]
        for call in message.get("tool_calls", []):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message | {"refusal": None}}

    def _finish_reason(self) -> str | None:
        return "tool_calls" if self._calls and self.request.finish_reason == "stop" else self.request.finish_reason

    def _logprobs(self, pieces: list[Piece]) -> Json:
        content = [
            self._token(piece.token, piece.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in piece.alternatives]}
            for piece in pieces
        ]
        return {"content": content, "refusal": None}


def envelope(choice: type[Choice], model_name: str, streamed: bool) -> Json:
    kind = choice.chunk_kind if streamed else choice.whole_kind
    return {
        "id": f"{choice.id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }


def usage(requests: list[Request], per_prompt: int) -> Json:
    prompt = sum(request.prompt_tokens for request in requests[::per_prompt])
    completion = sum(len(request.generated) for request in requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in requests[::per_prompt])},
    }
