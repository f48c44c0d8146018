"""What the protocols' request bodies share. A field that is not listed is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.problems import Problem

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# The most tokens of thinking, and the largest share of the answer's room that they may take.
_BUDGETS = {"minimal": (64, 0.1), "low": (256, 0.2), "medium": (1024, 0.5), "high": (4096, 0.8)}
_HIGHEST_SHARE = 0.9


class Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)
    __pydantic_extra__: dict[str, None] = Field(init=False)


class Body(Strict):
    model: str | None = None


class GeneratingBody(Body):
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # Beyond the APIs, under the names that other servers use.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None

    def sampling(self) -> Json:
        options = {name: getattr(self, name) for name in GeneratingBody.model_fields.keys() - {"model", "stream"}}
        if self.top_p == 0:  # OpenAI takes it to mean the likeliest token
            options |= {"top_p": None, "temperature": 0}
        return options | {"seed": None if self.seed is None else self.seed % 2**64}


def thinking_options(effort: Effort | None, model: LoadedModel, room: int) -> Json:
    """`room` is the most tokens that the answer may have."""
    if effort in (None, "none"):
        return {"think": False} if effort else {}
    most, share = _BUDGETS.get(str(effort), (room, _HIGHEST_SHARE))
    return {"think": model.encoder.style.thinks or None, "thinking_budget": min(most, int(share * room))}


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


def refusal(place: str, reason: str) -> Problem:
    return Problem(400, f"{place}: {reason}", place.partition(".")[0])


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Some templates take only one, and only at the start."""
    count = next((index for index, item in enumerate(messages) if item["role"] != "system"), len(messages))
    texts = [item["content"] for item in messages[:count] if item["content"]]
    return [{"role": "system", "content": "\n\n".join(texts)}] * bool(texts) + messages[count:]


def check_prompt_ending(add_generation_prompt: bool | None, continue_final_message: bool | None) -> None:
    if add_generation_prompt == bool(continue_final_message):
        raise refusal("add_generation_prompt", "it must be the opposite of continue_final_message")
