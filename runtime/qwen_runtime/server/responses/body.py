"""The request body, as messages and engine options."""

from typing import Annotated, Any, Literal

from pydantic import Field

from qwen_runtime.server.fields import Count, Json, NamedSchema, OpenAiBody, Strict, Whole, text_of
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.tools import AllowedTools, Tool, tool_options
from qwen_runtime.text.style import Effort

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    # The thinking itself always comes back, and no summary of it.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class _Function(Tool):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None
    defer_loading: bool | None = None

    def definition(self) -> Json:
        return self.model_dump(include={"name", "description", "parameters", "strict"})


class _AllowedTools(AllowedTools[_Function]):
    type: Literal["allowed_tools"]


class ResponsesBody(OpenAiBody):
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    tools: list[_Function] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Function | _AllowedTools | None = None
    # Features that are accepted only while they ask for nothing.
    background: Literal[False] | None = None
    truncation: Literal["disabled"] | None = None
    top_logprobs: Literal[0] | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    context_management: Annotated[list[Json], Field(max_length=0)] | None = None
    # Labels, and hints that change no result.
    user: str | None = None
    stream_options: Json | None = None
    max_tool_calls: Whole | None = None  # of built-in tools, and there are none

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def options(self) -> Json:
        options = self.sampling() | {
            **tool_options(self.tools, self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if self.text and (form := self.text.format) and form.type != "text":
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise refusal("text.format", "schema goes with the type json_schema")
            options["json_schema"] = {"type": "object"} if form.json_schema is None else form.json_schema
        return options


def messages_of(items: list[Json]) -> list[Json]:
    """An assistant's reasoning, words and calls are items of their own, and become one turn again."""
    messages: list[Json] = []

    def turn(*absent: str) -> Json:
        """The assistant's last turn, unless that has one of these already."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        kind, place = item.get("type") or "message", f"input.{index}"
        if kind == "message":
            role: Any = "system" if item.get("role") == "developer" else item.get("role")
            text = text_of(item.get("content"), place, _TEXT_PARTS)
            if role == "assistant":
                turn("content")["content"] = text
            else:
                messages.append({"role": role, "content": text})
        elif kind == "reasoning":
            if text := text_of(item.get("content") or item.get("summary"), place, ("reasoning_text", "summary_text")):
                turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = text
        elif kind == "function_call":
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            turn().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            text = text_of(item.get("output"), place, _TEXT_PARTS)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
        else:
            raise refusal(place, f"items of type {kind!r:.40} are not supported")
    return messages
