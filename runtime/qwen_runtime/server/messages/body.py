"""The request body, as messages and engine options."""

from typing import Annotated, Literal

from pydantic import Field

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.fields import (
    Count,
    Effort,
    GeneratingBody,
    Json,
    Strict,
    refusal,
    text_of,
    thinking_options,
    with_one_system_message,
)


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Strict):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    # Hints.
    cache_control: Json | None = None
    input_examples: list[Json] | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(Strict):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _Output(Strict):
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(GeneratingBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[Json] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # its older name
    stop_sequences: list[str] | None = None
    chat_template_kwargs: Json | None = None
    # Labels, and hints that change no result.
    metadata: Json | None = None
    cache_control: Json | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    context_management: Json | None = None

    def conversation(self) -> list[Json]:
        turns = [{"role": "system", "content": text_of(self.system, "system", ("text",), "\n\n")}]
        for index, message in enumerate(self.messages):
            turns += _turns(message, f"messages.{index}")
        return with_one_system_message(turns)

    def options(self, model: LoadedModel, room: int) -> Json:
        choice, output = self.tool_choice or _ToolChoice(type="auto"), self.output_config or _Output()
        if (choice.type == "tool") != (choice.name is not None):
            raise refusal("tool_choice", "name goes with the type tool")
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
            for tool in self.tools or ()
        ]
        form = output.format or self.output_format
        return self.sampling() | {
            "max_new_tokens": room,
            "stop": self.stop_sequences,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "tool_choice": choice.name or ("required" if choice.type == "any" else choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and form.json_schema,
            "continue_final_message": self.messages[-1].role == "assistant",
            "chat_template_kwargs": self.chat_template_kwargs,
            **self._thinking(model, output.effort, room),
        }

    def _thinking(self, model: LoadedModel, effort: Effort | None, room: int) -> Json:
        """In this API it is off unless it is asked for."""
        if self.thinking is None or self.thinking.type == "disabled":
            return {"think": False} if model.encoder.style.can_skip_thinking else {}
        budget = self.thinking.budget_tokens
        return thinking_options(effort or "high", model, room) | ({"thinking_budget": budget} if budget else {})


class MessagesBody(CountBody):
    max_tokens: Count


def _turns(message: _Message, place: str) -> list[Json]:
    """The results of tools are turns of their own, before the user's words."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Json] = []
    turn: Json = {"role": message.role}
    words = []
    for block in message.content:
        kind = block.get("type")
        if kind == "tool_result":
            text = text_of(block.get("content"), place, ("text",), "\n")
            text = f"Error: {text}" if block.get("is_error") else text
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
        elif kind == "tool_use":
            call = {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text_of(block.get("thinking"), place, ())
        elif kind != "redacted_thinking":
            words.append(block)
    turn["content"] = text_of(words, place, ("text",), "\n")
    return results if results and not words else [*results, turn]
