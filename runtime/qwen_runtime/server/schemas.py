"""The request bodies, and the engine options that each asks for. A field that is not listed is refused, unless null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qwen_runtime.server.problems import Problem
from qwen_runtime.text.prompts import Prompt

_SAME_NAME = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_SAME_NAME |= {"ignore_eos", "regex"}
_CHAT_NAMES = {"parallel_tool_calls", "continue_final_message", "chat_template_kwargs", "allow_control_tokens"}
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    __pydantic_extra__: dict[str, None]


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Schema(_Strict):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(alias="schema", default=None)
    strict: bool | None = None  # a schema is always enforced


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Body(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    # Beyond OpenAI's API, under the names that other servers use.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    # Labels, and features that are accepted only while they ask for nothing.
    user: str | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """How many alternatives go with each logprob; None if no logprobs are wanted."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        options = self.model_dump(include=_SAME_NAME)
        options["max_new_tokens"] = self.max_tokens
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token
            options |= {"top_p": None, "temperature": 0}
        options["seed"] = None if self.seed is None else self.seed % 2**64
        options["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text]
        if (form := self.response_format) is not None and form.type != "text":
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise Problem(400, "response_format: json_schema goes with the type json_schema", "response_format")
            options["json_schema"] = (form.json_schema.json_schema or {}) if form.json_schema else {"type": "object"}
        return options


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Alternatives | None = None
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def alternatives(self) -> int | None:
        return self.logprobs

    def options(self) -> dict[str, Any]:
        return super().options() | {"raw": True}


class _Tool(_Strict):
    type: Literal["function"] | None = None
    function: dict[str, Any]


class _Allowed(_Strict):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none"] | None = None
    store: Literal[False] | None = None
    modalities: list[Literal["text"]] | None = None
    # Beyond OpenAI's API.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    allow_control_tokens: bool | None = None
    # Labels, and hints that change no result.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    verbosity: str | None = None
    prediction: dict[str, Any] | None = None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Problem(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    def options(self) -> dict[str, Any]:
        if self.add_generation_prompt == bool(self.continue_final_message):
            words = "add_generation_prompt must be the opposite of continue_final_message"
            raise Problem(400, words, "add_generation_prompt")
        functions, chosen = [tool.function for tool in self.tools or ()], self.tool_choice
        if isinstance(chosen, _AllowedTools):
            names = [tool.function.get("name") for tool in chosen.allowed_tools.tools]
            functions, chosen = [item for item in functions if item.get("name") in names], chosen.allowed_tools.mode
        return super().options() | {
            **{name: getattr(self, name) for name in _CHAT_NAMES},
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "think": False if self.reasoning_effort else None,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "tool_choice": str(chosen.function.get("name")) if isinstance(chosen, _Tool) else chosen,
        }
