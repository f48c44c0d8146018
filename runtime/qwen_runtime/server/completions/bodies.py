"""The request bodies, and the engine options that each asks for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qwen_runtime.options import MAX_ALTERNATIVES
from qwen_runtime.server.fields import (
    Count,
    GeneratingBody,
    Hint,
    Json,
    NamedSchema,
    OpenAiBody,
    Refused,
    StreamOptions,
    Strict,
    Whole,
    check_prompt_ending,
)
from qwen_runtime.server.problems import Problem, refusal
from qwen_runtime.server.tools import AllowedTools, Tool, tool_options
from qwen_runtime.text.parts import image_sizes
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.style import Effort

_CHAT_NAMES = {"parallel_tool_calls", "continue_final_message", "allow_control_tokens"}

_AlternativeCount = Annotated[Whole, Field(ge=0, le=MAX_ALTERNATIVES)]


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChoicesBody(GeneratingBody):
    stop: str | list[str] | None = None
    n: Annotated[Whole, Field(ge=1, le=128)] | None = None
    stream_options: StreamOptions | None = None
    response_format: _ResponseFormat | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> Json:
        options = self.sampling()
        options["stop"] = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text]
        if (form := self.response_format) is not None and form.type != "text":
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise refusal("response_format", "json_schema goes with the type json_schema")
            options["json_schema"] = (form.json_schema.json_schema or {}) if form.json_schema else {"type": "object"}
        return options


class CompletionBody(ChoicesBody):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: Annotated[Whole, Field(ge=0)] | None = None
    logprobs: _AlternativeCount | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: str | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def options(self) -> Json:
        if self.suffix and self.echo:
            raise refusal("suffix", "it cannot go with echo")
        return super().options() | {"raw": True, "max_new_tokens": self.max_tokens, "logprobs": self.logprobs}


class _Tool(Tool):
    type: Literal["function"] | None = None
    function: Json

    def definition(self) -> Json:
        return self.function


class _AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools[_Tool]


class _Areas(Strict):
    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class _ImageSizes(BaseModel):
    """vLLM's, for every image of a request. Any other key would change the pixels, so it is refused."""

    model_config = ConfigDict(extra="forbid")

    min_pixels: Count | None = None
    max_pixels: Count | None = None
    size: _Areas = _Areas()
    fps: Hint = None  # of a video
    do_sample_frames: Hint = None

    def given_to(self, message: Json) -> Json:
        if not isinstance(parts := message.get("content"), list):
            return message
        sizes = {"min_pixels": self.min_pixels or self.size.shortest_edge}
        sizes["max_pixels"] = self.max_pixels or self.size.longest_edge
        return message | {
            "content": [part | sizes | image_sizes(part) if isinstance(part, dict) else part for part in parts]
        }


class ChatBody(ChoicesBody, OpenAiBody):
    has_history = True

    messages: Annotated[list[Json], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: _AlternativeCount | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools | None = None
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Hint = None
    prediction: Hint = None
    audio: Refused = None
    functions: Refused = None
    function_call: Refused = None
    web_search_options: Refused = None
    # Beyond OpenAI's API.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    allow_control_tokens: bool | None = None
    mm_processor_kwargs: _ImageSizes | None = None
    documents: Refused = None
    echo: Refused = None

    def prompts(self) -> list[Prompt]:
        return [self.conversation()]

    def conversation(self) -> list[Json]:
        sizes = self.mm_processor_kwargs
        return list(map(sizes.given_to, self.messages)) if sizes else self.messages

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Problem(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        check_prompt_ending(self.add_generation_prompt, self.continue_final_message)
        choice = self.tool_choice
        return super().options() | {
            **{name: getattr(self, name) for name in _CHAT_NAMES},
            "chat_template_kwargs": self.template_variables(),
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            **tool_options(self.tools, choice.allowed_tools if isinstance(choice, _AllowedTools) else choice),
        }
