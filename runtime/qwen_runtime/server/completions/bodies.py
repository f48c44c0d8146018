"""The request bodies, and the engine options that each asks for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from qwen_runtime.options import MAX_ALTERNATIVES
from qwen_runtime.server.fields import (
    AllowedTools,
    Count,
    GeneratingBody,
    Json,
    Strict,
    Tool,
    Whole,
    check_prompt_ending,
    tool_options,
)
from qwen_runtime.server.problems import Problem
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.style import Effort

_CHAT_NAMES = {"parallel_tool_calls", "continue_final_message", "chat_template_kwargs", "allow_control_tokens"}

Alternatives = Annotated[Whole, Field(ge=0, le=MAX_ALTERNATIVES)]


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Schema(Strict):
    name: str | None = None
    description: str | None = None
    json_schema: Json | None = Field(alias="schema", default=None)
    strict: bool | None = None  # a schema is always enforced


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChoicesBody(GeneratingBody):
    stop: str | list[str] | None = None
    n: Annotated[Whole, Field(ge=1, le=128)] | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    user: str | None = None  # a label

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> Json:
        options = self.sampling()
        options["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text]
        if (form := self.response_format) is not None and form.type != "text":
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise Problem(400, "response_format: json_schema goes with the type json_schema", "response_format")
            options["json_schema"] = (form.json_schema.json_schema or {}) if form.json_schema else {"type": "object"}
        return options


class CompletionBody(ChoicesBody):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def options(self) -> Json:
        return super().options() | {"raw": True, "max_new_tokens": self.max_tokens, "logprobs": self.logprobs}


class _Tool(Tool):
    type: Literal["function"] | None = None
    function: Json

    def definition(self) -> Json:
        return self.function


class _AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools[_Tool]


class ChatBody(ChoicesBody):
    messages: Annotated[list[Json], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = None
    # Beyond OpenAI's API.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    allow_control_tokens: bool | None = None
    # Labels, and hints that change no result.
    store: bool | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    service_tier: str | None = None
    verbosity: str | None = None
    prediction: Json | None = None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Problem(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        check_prompt_ending(self.add_generation_prompt, self.continue_final_message)
        choice = self.tool_choice
        return super().options() | {
            **{name: getattr(self, name) for name in _CHAT_NAMES},
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            **tool_options(self.tools, choice.allowed_tools if isinstance(choice, _AllowedTools) else choice),
        }
