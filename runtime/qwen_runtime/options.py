"""What a caller may ask of one generation, checked."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from types import UnionType
from typing import Any, NamedTuple, TypedDict, get_args, get_origin

from qwen_runtime.errors import InputError

DEFAULT_NEW_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_TOOLS = 1024
MAX_ALTERNATIVES = 20
MAX_BIAS = 100
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of Model.generate and its kin. None is the default; docs/reference/options.md has each.

    For type checkers, which cannot derive it from Options.
    """

    max_new_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    speculate: bool | None
    logprobs: int | None
    raw: bool | None
    system: str | None
    think: bool | None
    thinking_budget: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    allow_control_tokens: bool | None
    adapter: str | None
    cache_salt: str | None
    user: str | None


class Range(NamedTuple):
    least: float
    most: float = math.inf


def _option(default: Any, topic: str = "", help: str = "", within: Range | None = None) -> Any:
    """One with a topic is a flag of ort-generate too."""
    return field(default=default, metadata={"topic": topic, "help": help, "range": within})


@dataclass(frozen=True)
class Options:
    """The one table of options. Flags are made from it; tests hold the types above, the library and the docs to it."""

    raw: bool = _option(False, "prompt", "do not apply the chat template")
    system: str | None = _option(None, "prompt", "the system message")
    think: bool | None = _option(None, "prompt", "turn Qwen3's thinking on or off")
    thinking_budget: int | None = _option(None, "prompt", "close the think block after this many tokens", Range(0))
    chat_template_kwargs: Mapping[str, Any] | None = _option(None, "prompt", "more variables for the template")
    allow_control_tokens: bool = _option(False, "prompt", "read <|im_end|> and the like in a message as real tokens")
    continue_final_message: bool = _option(False)
    temperature: float = _option(0.0, "sampling", "0 is greedy", Range(0))
    top_k: int = _option(0, "sampling", "0 is off", Range(-1))
    top_p: float = _option(1.0, "sampling", "1 is off", Range(math.ulp(0), 1))
    min_p: float = _option(0.0, "sampling", "0 is off", Range(0, 1))
    repetition_penalty: float = _option(1.0, "sampling", "1 is off", Range(1e-20, 1000))  # a divisor, in float32
    presence_penalty: float = _option(0.0, "sampling", "0 is off", Range(-2, 2))
    frequency_penalty: float = _option(0.0, "sampling", "0 is off", Range(-2, 2))
    logit_bias: Mapping[int, float] | None = _option(None, "sampling", "by token id, from -100 to 100")
    seed: int | None = _option(None, "sampling", "default: random", Range(0))
    max_new_tokens: int = _option(DEFAULT_NEW_TOKENS, "output", f"default: {DEFAULT_NEW_TOKENS}", Range(1))
    min_tokens: int = _option(0, "output", "do not stop before this many", Range(0))
    stop: Sequence[str] = _option((), "output", "end before this text; may be repeated")
    stop_token_ids: Sequence[int] = _option((), "output", "end at any of these")
    ignore_eos: bool = _option(False, "output", "do not end at the model's stop ids")
    skip_special_tokens: bool | None = _option(None, "output", "default: show only an answer's markers")
    regex: str | None = _option(None, "output", "hold the answer to this regular expression")
    speculate: bool = _option(True, "output", "guess tokens ahead, which changes no answer; default: on")
    logprobs: int | None = _option(None, "output", "in JSON, with N alternatives each", Range(0, MAX_ALTERNATIVES))
    json_schema: Mapping[str, Any] | None = _option(None)
    tools: Sequence[Mapping[str, Any]] | None = _option(None)
    tool_choice: str | Mapping[str, Any] | None = _option(None)  # auto, none, required, or a tool or its name
    parallel_tool_calls: bool = _option(True)
    adapter: str | None = _option(None)
    cache_salt: str | None = _option(None)
    user: str | None = _option(None)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None:
                object.__setattr__(self, option.name, _checked(option, value))
        if len(self.stop) > MAX_STOP_STRINGS or not all(
            isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop
        ):
            raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
        if not all(_is_finite(bias) and abs(bias) <= MAX_BIAS for bias in (self.logit_bias or {}).values()):
            raise InputError(f"logit_bias must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}")
        if self.min_tokens > self.max_new_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}, but at most {self.max_new_tokens} may be generated")
        if self.json_schema is not None and self.regex is not None:
            raise InputError("give json_schema or regex, not both")
        if taken := _OWN_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
        if len(self.functions) > MAX_TOOLS:
            raise InputError(f"there are {len(self.functions)} tools, and the limit is {MAX_TOOLS}")
        if not all(isinstance(function.get("parameters") or {}, Mapping) for function in self.functions):
            raise InputError("the parameters of a tool must be a JSON schema, as an object")
        names = [function.get("name") for function in self.functions]
        if not all(isinstance(name, str) for name in names):
            raise InputError("each of the tools needs a function with a name")
        if self.must_call and not self.callable_functions:
            raise InputError(f"tool_choice is {self.tool_choice!r}, but no such tool is given")

    @property
    def functions(self) -> list[Mapping[str, Any]]:
        return [_function_of(tool) for tool in self.tools or ()]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def names_tool(self) -> bool:
        return self.must_call and self.tool_choice != "required"

    @property
    def callable_functions(self) -> list[Mapping[str, Any]]:
        name = self.tool_choice if isinstance(self.tool_choice, str) else _function_of(self.tool_choice).get("name")
        return [function for function in self.functions if not self.names_tool or function["name"] == name]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def constrained(self) -> bool:
        strict = any(function.get("strict") for function in self.functions)
        calls = self.must_call or strict or not self.parallel_tool_calls
        return self.json_schema is not None or self.regex is not None or (self.offers_tools and calls)

    @classmethod
    def resolve(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> "Options":
        """The caller's options over the checkpoint's. None means not given."""
        if unknown := given.keys() - {item.name for item in fields(cls)}:
            raise InputError(f"unknown option {', '.join(sorted(unknown))}")
        chosen = {name: value for name, value in given.items() if value is not None}
        if isinstance(chosen.get("stop"), str):
            chosen["stop"] = [chosen["stop"]]
        if isinstance(chosen.get("logprobs"), bool):
            chosen["logprobs"] = 0 if chosen["logprobs"] else None
        if isinstance(bias := chosen.get("logit_bias"), Mapping):
            chosen["logit_bias"] = {_token_id("logit_bias", token): value for token, value in bias.items()}
        if isinstance(ids := chosen.get("stop_token_ids"), list | tuple):
            chosen["stop_token_ids"] = [_token_id("stop_token_ids", token) for token in ids]
        if isinstance(variables := chosen.get("chat_template_kwargs"), Mapping):
            chosen["chat_template_kwargs"] = variables = dict(variables)
            if (think := variables.pop("enable_thinking", None)) is not None:
                chosen.setdefault("think", think)
        # Under a greedy default these filters would do nothing, so asking for one turns sampling on.
        filtered = chosen.get("top_k", 0) not in (0, -1) or chosen.get("min_p") or chosen.get("top_p", 1) != 1
        if filtered and not defaults.get("temperature"):
            chosen.setdefault("temperature", 1.0)
        if chosen.get("temperature") == 0:  # this one is advice for sampling, and transformers has none
            chosen.setdefault("presence_penalty", 0)
        return cls(**{**defaults, **chosen})


def whole(value: Any) -> Any:
    """3.0 as 3, since JSON does not tell them apart. Anything else as it is."""
    return int(value) if _is_finite(value) and value == int(value) else value


def kinds_of(option: Field[Any]) -> tuple[Any, ...]:
    members = get_args(option.type) if isinstance(option.type, UnionType) else [option.type]
    return tuple(get_origin(member) or member for member in members)


def _checked(option: Field[Any], value: Any) -> Any:
    kinds, within = kinds_of(option), option.metadata["range"]
    if within is None:
        if not isinstance(value, kinds) or (isinstance(value, str) and str not in kinds):
            raise InputError(f"{option.name} cannot be of type {type(value).__name__}")
        return value
    if _is_finite(value):
        number = whole(value) if int in kinds else float(value)
        if isinstance(number, kinds) and within.least <= number <= within.most:
            return number
    bounds = f"{within.least:g} or more" if within.most == math.inf else f"from {within.least:g} to {within.most:g}"
    bounds = bounds.replace(f"from {math.ulp(0):g} to", "above 0 and at most")
    raise InputError(f"{option.name} must be a {'whole ' if int in kinds else ''}number, {bounds}, not {_shown(value)}")


def _is_finite(value: Any) -> bool:
    """A number that a float can hold."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def _shown(value: Any) -> str:
    """Python refuses to print the longest integers."""
    return "a number of over 300 digits" if type(value) is int and not _is_finite(value) else f"{value!r:.40}"


def _token_id(option: str, token: Any) -> int:
    """In JSON, the keys are strings."""
    if isinstance(token, str) and re.fullmatch("[0-9]{1,18}", token):
        return int(token)
    if not _is_finite(token) or token != int(token):
        raise InputError(f"{option} has {_shown(token)}, which is no token id")
    return int(token)


def _function_of(tool: Any) -> Mapping[str, Any]:
    """With or without OpenAI's wrapper around it."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}
