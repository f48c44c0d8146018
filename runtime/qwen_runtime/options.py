"""What a caller may ask of one generation, checked."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from types import UnionType
from typing import Any, TypedDict, get_args, get_origin

from qwen_runtime.errors import InputError

DEFAULT_NEW_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_TOOLS = 1024
MAX_ALTERNATIVES = 20
MAX_BIAS = 100
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of Model.generate and its kin. None is the default; docs/generating.md has each.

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


def _ranged(default: float | None, allowed: Callable[[float], bool], wanted: str) -> Any:
    return field(default=default, metadata={"allowed": allowed, "wanted": wanted})


def _count(default: int | None, least: int = 0) -> Any:
    return _ranged(default, lambda n: n >= least, f"a whole number, {least} or more")


def _between(default: float, least: float, most: float) -> Any:
    return _ranged(default, lambda x: least <= x <= most, f"from {least} to {most}")


@dataclass(frozen=True)
class Options:
    """Each is checked against its annotation, and a number against its range."""

    max_new_tokens: int = _count(DEFAULT_NEW_TOKENS, least=1)
    temperature: float = _ranged(0.0, lambda t: t >= 0, "a number, 0 or more")
    top_k: int = _ranged(0, lambda k: k >= -1, "a whole number; 0 and -1 are off")
    top_p: float = _ranged(1.0, lambda p: 0 < p <= 1, "above 0 and at most 1")
    min_p: float = _between(0.0, 0, 1)
    repetition_penalty: float = _between(1.0, 1e-20, 1000)  # logits are divided by it, in float32
    presence_penalty: float = _between(0.0, -2, 2)
    frequency_penalty: float = _between(0.0, -2, 2)
    seed: int | None = _count(None)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    speculate: bool = True
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None  # auto, none, required, or a tool or its name
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    allow_control_tokens: bool = False
    adapter: str | None = None
    cache_salt: str | None = None
    user: str | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = _count(0)
    stop_token_ids: Sequence[int] = ()
    thinking_budget: int | None = _count(None)
    # How many alternatives go with each.
    logprobs: int | None = _ranged(
        None, lambda n: 0 <= n <= MAX_ALTERNATIVES, f"from 0 to {MAX_ALTERNATIVES}, and whole"
    )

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


def _checked(option: Field[Any], value: Any) -> Any:
    members = get_args(option.type) if isinstance(option.type, UnionType) else [option.type]
    kinds: tuple[Any, ...] = tuple(get_origin(member) or member for member in members)
    if not option.metadata:
        if not isinstance(value, kinds):
            raise InputError(f"{option.name} cannot be of type {type(value).__name__}")
        return value
    if _is_finite(value):
        number = whole(value) if int in kinds else float(value)
        if isinstance(number, kinds) and option.metadata["allowed"](number):
            return number
    raise InputError(f"{option.name} must be {option.metadata['wanted']}, not {_shown(value)}")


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
