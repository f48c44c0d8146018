"""What the protocols' request bodies share. A field that is not listed is refused, unless it is null."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from qwen_runtime.options import whole
from qwen_runtime.server.problems import refusal

Json = dict[str, Any]
Whole = Annotated[int, BeforeValidator(whole)]
Count = Annotated[Whole, Field(ge=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    __pydantic_extra__: dict[str, None] = Field(init=False)


class Body(Strict):
    model: str | None = None


class GeneratingBody(Body):
    stream: bool | None = None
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
    regex: str | None = None

    def sampling(self) -> Json:
        options = {name: getattr(self, name) for name in GeneratingBody.model_fields.keys() - {"model", "stream"}}
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token
            options |= {"top_p": None, "temperature": 0}
        return options | {"seed": None if self.seed is None else self.seed % 2**64}


class OpenAiBody(GeneratingBody):
    """What a chat completion and a response both take."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None  # beyond the API
    store: bool | None = None
    # Labels, and hints that change no result.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None
    service_tier: str | None = None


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
        if kind not in kinds or not isinstance(text := part.get("text", part.get("refusal")), str):
            raise refusal(place, f"only text is supported here, and this is {kind!r:.40}")
        texts.append(text)
    return separator.join(texts)


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Some templates take only one, and only at the start."""
    count = next((index for index, item in enumerate(messages) if item["role"] != "system"), len(messages))
    texts = [item["content"] for item in messages[:count] if item["content"]]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[count:]] if texts else messages[count:]


def check_prompt_ending(add_generation_prompt: bool | None, continue_final_message: bool | None) -> None:
    if add_generation_prompt == bool(continue_final_message):
        raise refusal("add_generation_prompt", "it must be the opposite of continue_final_message")
