"""The request body, as messages and engine options."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from qwen_runtime.server.fields import (
    Count,
    Hint,
    Json,
    NamedSchema,
    OpenAiBody,
    Refused,
    StreamOptions,
    Strict,
    content_of,
    text_of,
)
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.responses.tools import Custom, Function, OfferedTool, added_by, full_name
from qwen_runtime.server.tools import AllowedTools, tool_options
from qwen_runtime.text.messages import joined
from qwen_runtime.text.parts import UnreadableError, left_out_kind
from qwen_runtime.text.style import Effort

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    format: _Format | None = None
    verbosity: Hint = None


class _Reasoning(Strict):
    effort: Effort | None = None
    # The thinking itself always comes back, and no summary of it.
    summary: Hint = None
    generate_summary: Hint = None
    context: Hint = None
    mode: Hint = None
    experimental: Refused = None


class _AllowedTools(AllowedTools[Function | Custom]):
    type: Literal["allowed_tools"]


class ResponsesBody(OpenAiBody):
    has_history = True

    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Function | Custom | _AllowedTools | None = None
    truncation: Literal["auto", "disabled"] | None = None
    stream_options: StreamOptions | None = None
    include: list[str] | None = None  # but for logprobs, these are parts of what we never make
    access_programs: Hint = None
    background_options: Hint = None
    client_metadata: Hint = None  # Codex's
    image: Hint = None
    max_tool_calls: Hint = None  # of built-in tools
    storage_routing: Hint = None
    background: Refused = None
    context_management: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    top_logprobs: Refused = None

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def ignored(self, place: str = "") -> Iterator[str]:
        yield from super().ignored()
        for item in added_by(self.items()):
            yield from item.ignored("input.")

    def options(self, tools: Sequence[Function | Custom]) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise refusal("include", "logprobs are not supported here; chat completions have them")
        options = self.sampling() | {
            **tool_options(tools, self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.template_variables(),
        }
        if self.text and (form := self.text.format) and form.type != "text":
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise refusal("text.format", "schema goes with the type json_schema")
            options["json_schema"] = {"type": "object"} if form.json_schema is None else form.json_schema
        return options


def messages_of(items: list[Json], are_past: bool = False) -> list[Json]:
    """An assistant's reasoning, words and calls are items of their own, and become one turn again."""
    messages: list[Json] = []

    def turn(*absent: str) -> Json:
        """The assistant's last turn, unless that has one of these already."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        kind, place = item.get("type") or "message", f"input.{index}"
        is_past = are_past or index < len(items) - 1
        if kind == "message":
            role: Any = "system" if item.get("role") == "developer" else item.get("role")
            content = item.get("content")
            is_system = role == "system"
            text = text_of(content, place, _TEXT_PARTS) if is_system else content_of(content, place, is_past)
            if role == "assistant":
                turn("content")["content"] = text
            else:
                messages.append({"role": role, "content": text})
        elif kind == "reasoning":
            if text := text_of(item.get("content") or item.get("summary"), place, ("reasoning_text", "summary_text")):
                turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = text
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            name = full_name(item.get("namespace"), item.get("name"))
            turn().setdefault("tool_calls", []).append(
                {"id": item.get("call_id"), "name": name, "arguments": arguments}
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            text = content_of(item.get("output"), place, may_leave_out=True)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
        elif kind != "additional_tools" and is_past:  # such as a search that another provider ran
            own = turn("tool_calls")
            own["content"] = joined(own["content"], left_out_kind(UnreadableError(kind))["text"])
        elif kind != "additional_tools":
            raise refusal(place, f"items of type {kind!r:.40} are not supported")
    return messages
