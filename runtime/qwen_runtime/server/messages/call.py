"""One message, whole or as events, and the count of a prompt's tokens."""

import json
from collections.abc import Iterator

from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.reading import tokenize
from qwen_runtime.server.blocks import Block, BlockCall
from qwen_runtime.server.call import Call, new_id
from qwen_runtime.server.fields import Json
from qwen_runtime.server.messages.body import CountBody, MessagesBody
from qwen_runtime.server.problems import Problem

_TEXT_TYPES = {"reasoning": "thinking", "content": "text"}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class CountCall(Call):
    def __init__(self, body: CountBody) -> None:
        self._body = body

    def prepare(self, model: LoadedModel, name: str) -> None:
        model.check_task(Task.GENERATE)
        self._count = len(tokenize(model, *self._body.prompt(model)))

    def whole(self) -> Json:
        return {"input_tokens": self._count}


class MessagesCall(BlockCall):
    def __init__(self, body: MessagesBody) -> None:
        super().__init__()
        self._body, self.streamed = body, bool(body.stream)

    def prepare(self, model: LoadedModel, name: str) -> None:
        self.requests = [make_request(model, *self._body.prompt(model))]
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": name}

    def opening(self) -> Iterator[str]:
        start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield self._event({"type": "message_start", "message": self._message | start})

    def heartbeat(self) -> Iterator[str]:
        yield self._event({"type": "ping"})

    def closing(self) -> Iterator[str]:
        yield self._event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield self._event({"type": "message_stop"})

    def failure(self, problem: Problem) -> str:
        return self._event(problem.anthropic_body)

    def _begun(self, block: Block) -> Iterator[Json]:
        empty: Json = {"input": {}} if block.call else {"signature": ""} if block.kind == "reasoning" else {}
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block) | empty}

    def _grown(self, block: Block, text: str) -> Json:
        return _delta(block, _TEXT_TYPES[block.kind], **{_TEXT_TYPES[block.kind]: text})

    def _ended(self, block: Block) -> Iterator[Json]:
        if block.call:
            yield _delta(block, "input_json", partial_json=json.dumps(block.call.arguments))
        elif block.kind == "reasoning":
            yield _delta(block, "signature", signature=_SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _answer(self) -> Json:
        return self._message | {"content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        [request] = self.requests
        if request.finish_reason == "length":
            is_as_asked = len(request.generated) == self._body.max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif request.transcript.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.call for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": request.transcript.stop_string or None}

    def _usage(self) -> Json:
        """This API's three kinds of input add up to the prompt. What is cached is known once it has a slot."""
        [request] = self.requests
        return {
            "input_tokens": request.prompt_tokens - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(request.generated),
        }


def _content(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.call.name, "input": block.call.arguments}
    kind = _TEXT_TYPES[block.kind]
    return {"type": kind, kind: block.text} | ({"signature": _SIGNATURE} if block.kind == "reasoning" else {})


def _delta(block: Block, kind: str, /, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", **fields}}
