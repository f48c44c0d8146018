"""One response, whole or as events."""

import itertools
import json
import time
from collections.abc import Iterator

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.shortening import fits, newest_turns
from qwen_runtime.server.blocks import Block, BlockCall
from qwen_runtime.server.call import new_id
from qwen_runtime.server.effort import with_budget, with_effort
from qwen_runtime.server.fields import Json
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.responses.body import ResponsesBody, messages_of
from qwen_runtime.server.responses.store import Store
from qwen_runtime.server.responses.tools import Custom, added_by, flattened
from qwen_runtime.server.system_messages import for_template, with_one_system_prompt
from qwen_runtime.text.calls import ToolCall

_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}
_TOOL_DEFAULTS: dict[str, Json] = {"function": {"parameters": None, "strict": False}, "namespace": {"description": ""}}
_ECHOED = {"instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p", "user", "reasoning"}


class ResponsesCall(BlockCall):
    def __init__(self, body: ResponsesBody, store: Store) -> None:
        super().__init__()
        self._body, self._store, self.streamed = body, store, bool(body.stream)
        self._numbers = itertools.count()

    def prepare(self, model: LoadedModel, name: str) -> None:
        body, store = self._body, self._store
        items = [store.item(str(i.get("id"))) if i.get("type") == "item_reference" else i for i in body.items()]
        before = store.get(body.previous_response_id) if body.previous_response_id else None
        earlier = before.conversation() if before else []
        self._turn = None if body.store is False else store.begin(before, items)
        offered = [*(body.tools or ()), *(tool for item in added_by(earlier + items) for tool in item.tools)]
        self._tools = {tool.definition()["name"]: tool for tool in flattened(offered)}
        messages = [{"role": "system", "content": body.instructions}, *messages_of(earlier, True), *messages_of(items)]
        messages = for_template(with_one_system_prompt(messages), model)
        effort, most = body.reasoning.effort if body.reasoning else None, body.max_output_tokens or model.context
        options = with_effort(body.options(list(self._tools.values())) | {"max_new_tokens": most}, effort, model)
        if body.truncation == "auto" and not fits(model.encoder, messages, options, model.context - 1):
            messages = newest_turns(model.encoder, messages, options, model.context - min(most, model.context // 4))
        self.requests = [make_request(model, messages, with_budget(options, effort, model, messages))]

        given = body.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"input"})
        tools = given.get("tools", [])
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["usage", "error", "incomplete_details"]),
            **{key: given.get(key) for key in _ECHOED},
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "tools": [_TOOL_DEFAULTS.get(tool["type"], {}) | tool for tool in tools],
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": body.store is not False,
            "metadata": body.metadata or {},
            "truncation": body.truncation or "disabled",
        }

    def opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event({"type": f"response.{kind}", "response": self._response})

    def heartbeat(self) -> Iterator[str]:
        yield self._event({"type": "response.in_progress", "response": self._response})

    def closing(self) -> Iterator[str]:
        response = self._answer()
        yield self._event({"type": f"response.{response['status']}", "response": response})

    def failure(self, problem: Problem) -> str:
        error = {"code": "server_error", "message": problem.message}
        failed = self._response | {"status": "failed", "error": error}
        return self._event({"type": "response.failed", "response": failed})

    def _event(self, data: Json) -> str:
        return super()._event(data | {"sequence_number": next(self._numbers)})

    def _begun(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        empty: Json = {_key_of_input(item): ""} if block.call else {"content": []}
        item |= empty | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def _grown(self, block: Block, text: str) -> Json:
        return {"type": f"response.{_TEXT_TYPES[block.kind]}.delta", **_place(block), "delta": text, "logprobs": []}

    def _ended(self, block: Block) -> Iterator[Json]:
        item, place = self._finished(block), _place(block)
        if block.call:
            key = _key_of_input(item)
            yield {"type": f"response.{item['type']}_{key}.delta", **place, "delta": item[key]}
            yield {"type": f"response.{item['type']}_{key}.done", **place, "name": item["name"], key: item[key]}
        else:
            yield {"type": f"response.{_TEXT_TYPES[block.kind]}.done", **place, "text": block.text, "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _finished(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and not block.call and self.requests[0].finish_reason == "length"
        return self._item(block) | {"status": "incomplete" if is_cut else "completed"}

    def _answer(self) -> Json:
        [request] = self.requests
        complete = request.finish_reason == "stop"
        response = self._response | {
            "status": "completed" if complete else "incomplete",
            "incomplete_details": None if complete else {"reason": "max_output_tokens"},
            "output": [self._finished(block) for block in self.blocks],
            "usage": {
                "input_tokens": request.prompt_tokens,
                "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(request.generated),
                "output_tokens_details": {"reasoning_tokens": request.transcript.thinking_tokens},
                "total_tokens": len(request.tokens),
            },
        }
        if self._turn and request.finish_reason != "cancelled":
            self._store.put(self._turn, response)
        return response

    def _item(self, block: Block) -> Json:
        own: Json
        if block.call:
            own = {"call_id": f"call_{block.id}", **self._call(block.call)}
        elif block.kind == "reasoning":
            own = {"type": "reasoning", "summary": [], "content": [_part(block)]}
        else:
            own = {"type": "message", "role": "assistant", "content": [_part(block)]}
        return {"id": _PREFIXES[block.kind] + block.id} | own

    def _call(self, call: ToolCall) -> Json:
        """As the client named the tool, and of its kind."""
        tool, arguments = self._tools.get(call.name), json.dumps(call.arguments, ensure_ascii=False)
        names = {"name": tool.name, "namespace": tool.namespace} if tool and tool.namespace else {"name": call.name}
        if isinstance(tool, Custom):
            text = call.arguments.get("input")
            return {"type": "custom_tool_call", **names, "input": text if isinstance(text, str) else arguments}
        return {"type": "function_call", **names, "arguments": arguments}


def _key_of_input(call: Json) -> str:
    return "arguments" if call["type"] == "function_call" else "input"


def _part(block: Block) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _TEXT_TYPES[block.kind], "text": block.text} | extra


def _place(block: Block) -> Json:
    place = {"item_id": _PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.call else place | {"content_index": 0}
