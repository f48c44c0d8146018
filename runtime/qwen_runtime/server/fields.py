"""What the protocols' request bodies share.

Each field that an API defines is listed: with its type if we honour it, or else as a Hint or as Refused.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from qwen_runtime.errors import InputError
from qwen_runtime.options import whole
from qwen_runtime.server.problems import refusal
from qwen_runtime.text.messages import joined
from qwen_runtime.text.parts import UnreadableError, left_out_kind, read_part


def _asks_for_nothing(value: Any) -> None:
    if value not in (None, False, [], "", "none", {"type": "disabled"}):
        raise PydanticCustomError("refused", "this parameter is not supported")


Json = dict[str, Any]
Whole = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Whole, Field(ge=1)]
Hint = Annotated[Any, "changes no result"]
Refused = Annotated[Any, AfterValidator(_asks_for_nothing)]


class Strict(BaseModel):
    """Strict about the types of the fields that it lists. Any other is ignored."""

    model_config = ConfigDict(extra="allow", strict=True)

    def ignored(self, place: str = "") -> Iterator[str]:
        """A line for the log about each thing that will have no effect, in it or inside it."""
        for name, value in (self.model_extra or {}).items():
            if value is not None:
                yield f"ignoring the unknown field {place + name[:80]!a}"
        for name in type(self).model_fields:
            for part in value if isinstance(value := getattr(self, name), list) else [value]:
                if isinstance(part, Strict):
                    yield from part.ignored(f"{place}{name}.")


class Body(Strict):
    has_history: ClassVar[bool] = False  # whether its client sends the same items again with each turn

    model: str | None = None
    cache_salt: str | None = None
    user: str | None = None

    def identity(self) -> str | None:
        """All that says which of a client's users this is for."""
        return self.user


class _Sampling(Strict):
    """Under the names of the engine's options."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    seed: Whole | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # Beyond the APIs, under the names that other servers use.
    top_k: Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Whole | None = None
    stop_token_ids: list[Whole] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None


class GeneratingBody(Body, _Sampling):
    stream: bool | None = None
    # The habits of other local servers.
    repeat_penalty: float | None = None
    cache_prompt: Hint = None
    keep_alive: Hint = None
    grammar: Refused = None
    json_schema: Refused = None
    structured_outputs: Refused = None
    guided_json: Refused = None
    guided_regex: Refused = None
    guided_choice: Refused = None
    guided_grammar: Refused = None
    bad_words: Refused = None
    use_beam_search: Refused = None
    allowed_token_ids: Refused = None
    chat_template: Refused = None
    include_stop_str_in_output: Refused = None
    prompt_embeds: Refused = None
    truncate_prompt_tokens: Refused = None

    def sampling(self) -> Json:
        options = {name: getattr(self, name) for name in _Sampling.model_fields}
        if self.repetition_penalty is None:
            options["repetition_penalty"] = self.repeat_penalty
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token
            options |= {"top_p": None, "temperature": 0}
        options |= {"cache_salt": self.cache_salt, "user": self.identity()}
        return options | {"seed": None if self.seed is None else self.seed % 2**64}


class _CacheOptions(Strict):
    mode: Hint = None
    ttl: Hint = None
    comparison_response_id: Hint = None
    prewarm: Refused = None


class OpenAiBody(GeneratingBody):
    """What a chat completion and a response both take."""

    parallel_tool_calls: bool | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: _CacheOptions | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Hint = None
    safety_identifier: str | None = None
    service_tier: Hint = None
    moderation: Refused = None
    # Beyond the API.
    chat_template_kwargs: Json | None = None
    enable_thinking: bool | None = None

    def identity(self) -> str | None:
        names = [self.user, self.safety_identifier, self.prompt_cache_key, (self.metadata or {}).get("user_id")]
        return "\0".join(dict.fromkeys(filter(None, names))) or None

    def template_variables(self) -> Json | None:
        if self.enable_thinking is None:
            return self.chat_template_kwargs
        return {"enable_thinking": self.enable_thinking, **(self.chat_template_kwargs or {})}


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Hint = None


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    json_schema: Json | None = Field(alias="schema", default=None)
    strict: bool | None = None  # a schema is always enforced


def text_of(content: Any, place: str, kinds: tuple[str, ...], separator: str = "") -> str:
    """A string, or a list of parts of these types."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in kinds or not isinstance(text := part.get("refusal") or part.get("text"), str):
            raise refusal(place, f"only text is supported here, and this is {kind!r:.40}")
        texts.append(text)
    return separator.join(texts)


def content_of(content: Any, place: str, may_leave_out: bool, separator: str = "") -> Any:
    """A string, or a list of text and images, which come in Anthropic's form or in that of OpenAI's responses."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [_part_of(each, place, may_leave_out) for each in (content if isinstance(content, list) else [content])]
    runs = groupby(parts, lambda part: part["type"] == "text")
    return joined(
        *(separator.join(part["text"] for part in run) if is_text else [*run] for is_text, run in runs), separator=""
    )


def _part_of(given: Any, place: str, may_leave_out: bool) -> Json:
    try:
        return read_part(given)
    except InputError as error:
        if not (may_leave_out and isinstance(given, dict)):
            raise refusal(place, str(error)) from error
        return left_out_kind(UnreadableError(given.get("type")))


def check_prompt_ending(add_generation_prompt: bool | None, continue_final_message: bool | None) -> None:
    if add_generation_prompt == bool(continue_final_message):
        raise refusal("add_generation_prompt", "it must be the opposite of continue_final_message")
