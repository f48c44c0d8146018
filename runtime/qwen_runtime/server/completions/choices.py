"""Generated pieces in the response shapes of the OpenAI API, streamed or whole."""

import codecs
import json

from qwen_runtime.engine.readings import Scoring
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece, deltas_in
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.call import new_id
from qwen_runtime.server.completions.logprobs import Entry, Speller
from qwen_runtime.server.fields import Json


class Choice:
    """One request's part of a /v1/completions answer."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LoadedModel, index: int, request: Request | None, scored: bool) -> None:
        """With no request, nothing is generated."""
        self.index, self._request = index, request
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")
        self._speller = Speller(model, isinstance(self, ChatChoice)) if scored else None

    def opening(self) -> Json | None:
        """The chunk that a stream starts with."""
        return None

    def chunk(self, pieces: list[Piece], last: bool) -> Json:
        return {
            "index": self.index,
            **self._body(pieces),
            "logprobs": self._logprobs(self._entries(self._speller, pieces, last)) if self._speller else None,
            "finish_reason": self._finish_reason() if last else None,
        }

    def whole(self) -> Json:
        return self.chunk(self._request.transcript.pieces if self._request else [], last=True)

    def _body(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _finish_reason(self) -> str | None:
        return self._request.finish_reason if self._request else "length"

    def _entries(self, speller: Speller, pieces: list[Piece], last: bool) -> list[Entry]:
        return list(speller.entries(pieces, last))

    def _logprobs(self, entries: list[Entry]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(entry.spelling))
        # The sampled token is always listed. Reversed, so that of two ids with one spelling the likelier stands.
        top = [[(entry.spelling, entry.logprob), *reversed(entry.alternatives)] for entry in entries]
        return {
            "tokens": [_readable(entry.spelling) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if pairs[0][1] is None else {_readable(text): p for text, p in pairs} for pairs in top
            ],
            "text_offset": offsets,
        }


class EchoChoice(Choice):
    """Begins with its prompt. Scorers count on an entry for every token, so none is left out."""

    def __init__(
        self, model: LoadedModel, index: int, request: Request | None, prompt: str, scoring: Scoring | None
    ) -> None:
        super().__init__(model, index, request, scoring is not None)
        self._prompt, self._scoring = prompt, scoring

    def _body(self, pieces: list[Piece]) -> Json:
        prompt, self._prompt = self._prompt, ""
        return {"text": prompt + super()._body(pieces)["text"]}

    def _entries(self, speller: Speller, pieces: list[Piece], last: bool) -> list[Entry]:
        entries = [speller.entry(piece.token, piece.logprob, piece.alternatives) for piece in pieces]
        scoring, self._scoring = self._scoring, None
        if scoring is None:
            return entries
        scored = map(speller.entry, scoring.whole[1:], scoring.logprobs, scoring.alternatives)
        return [speller.entry(scoring.whole[0], None, ()), *scored, *entries]


class ChatChoice(Choice):
    """One request's part of a /v1/chat/completions answer."""

    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _calls = 0  # that it has given so far

    def opening(self) -> Json | None:
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def whole(self) -> Json:
        chunk = super().whole()
        message = {"role": "assistant", "content": ""} | chunk.pop("delta")
        for call in message.get("tool_calls", []):
            del call["index"]
            message["content"] = message["content"] or None
        return {"index": self.index, "message": message | {"refusal": None}} | chunk

    def _body(self, pieces: list[Piece]) -> Json:
        deltas = deltas_in(*pieces)
        calls = []
        for call in (delta.tool_call for delta in deltas if delta.tool_call):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            calls.append({"index": self._calls, "id": new_id("call_"), "type": "function", "function": function})
            self._calls += 1
        fields = {
            "content": "".join(delta.content for delta in deltas),
            "reasoning_content": "".join(delta.reasoning for delta in deltas),
            "tool_calls": calls,
        }
        return {"delta": {name: value for name, value in fields.items() if value}}

    def _finish_reason(self) -> str | None:
        reason = super()._finish_reason()
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _logprobs(self, entries: list[Entry]) -> Json:
        content = [
            _token(entry.spelling, entry.logprob) | {"top_logprobs": [_token(*pair) for pair in entry.alternatives]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


def _token(spelling: bytes, logprob: float | None) -> Json:
    return {"token": _readable(spelling), "logprob": logprob, "bytes": list(spelling)}


def _readable(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
