"""The request body, as messages and engine options."""

from typing import Annotated, Literal

from pydantic import Field

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.effort import with_budget, with_effort
from qwen_runtime.server.fields import Count, GeneratingBody, Json, Strict, text_of, with_one_system_message
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.tools import Tool, tool_options
from qwen_runtime.text.style import Effort


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Tool):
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

    def definition(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }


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

    def options(self, model: LoadedModel) -> Json:
        """In this API, thinking is off unless it is asked for."""
        choice, output = self.tool_choice or _ToolChoice(type="auto"), self.output_config or _Output()
        if (choice.type == "tool") != (choice.name is not None):
            raise refusal("tool_choice", "name goes with the type tool")
        form, mode = output.format or self.output_format, "required" if choice.type == "any" else choice.type
        options = self.sampling() | {
            "stop": self.stop_sequences,
            **tool_options(self.tools, {"name": choice.name} if mode == "tool" else mode),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and form.json_schema,
            "continue_final_message": self.messages[-1].role == "assistant",
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        style = model.encoder.style
        if self.thinking is None or self.thinking.type == "disabled":
            return options | {"think": False if style.can_skip_thinking else None}
        return with_effort(options | {"think": style.thinks or None}, output.effort, model)


class MessagesBody(CountBody):
    max_tokens: Count

    def options(self, model: LoadedModel) -> Json:
        options = super().options(model) | {"max_new_tokens": min(self.max_tokens, model.context)}
        if self.thinking is None or self.thinking.type == "disabled":
            return options
        effort = (self.output_config or _Output()).effort or "high"
        return with_budget(
            options | {"thinking_budget": self.thinking.budget_tokens}, effort, model, self.conversation()
        )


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
