"""What a caller may ask of one generation, checked."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from qwen_runtime.errors import InputError

DEFAULT_NEW_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_TOOLS = 1024
MAX_ALTERNATIVES = 20
MAX_BIAS = 100
_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_new_tokens": (Integral, lambda n: n >= 1, "a whole number, 1 or more"),
    "temperature": (Real, lambda t: 0 <= t < math.inf, "a number, 0 or more"),
    "top_k": (Integral, lambda k: k >= -1, "a whole number; 0 and -1 are off"),
    "top_p": (Real, lambda p: 0 < p <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "repetition_penalty": (Real, lambda r: 0 < r <= 1000, "above 0 and at most 1000"),
    "presence_penalty": (Real, lambda p: -2 <= p <= 2, "from -2 to 2"),
    "frequency_penalty": (Real, lambda p: -2 <= p <= 2, "from -2 to 2"),
    "seed": (Integral, lambda s: s >= 0, "a whole number, 0 or more"),
    "min_tokens": (Integral, lambda n: n >= 0, "a whole number, 0 or more"),
    "thinking_budget": (Integral, lambda n: n >= 0, "a whole number, 0 or more"),
    "logprobs": (Integral, lambda n: 0 <= n <= MAX_ALTERNATIVES, f"a whole number from 0 to {MAX_ALTERNATIVES}"),
}
_TYPES: dict[str, type] = {
    "stop": Sequence,
    "stop_token_ids": Sequence,
    "logit_bias": Mapping,
    "ignore_eos": bool,
    "speculate": bool,
    "raw": bool,
    "system": str,
    "think": bool,
    "tools": Sequence,
    "tool_choice": str,
    "parallel_tool_calls": bool,
    "json_schema": Mapping,
    "regex": str,
    "continue_final_message": bool,
    "chat_template_kwargs": Mapping,
    "allow_control_tokens": bool,
}
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of Model.generate and its kin. None is the default; docs/generating.md has each."""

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
    speculate: bool | None
    logprobs: int | None
    raw: bool | None
    system: str | None
    think: bool | None
    thinking_budget: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    allow_control_tokens: bool | None


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    speculate: bool = True
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | None = None  # auto, none, required, or a tool's name
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    allow_control_tokens: bool = False
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    thinking_budget: int | None = None
    logprobs: int | None = None  # how many alternatives go with each

    def __post_init__(self) -> None:
        for name, (kind, allowed, wanted) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not allowed(value)):
                raise InputError(f"{name} must be {wanted}, not {value!r}")
        for name, kind in _TYPES.items():
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise InputError(f"{name} cannot be of type {type(value).__name__}")
        if len(self.stop) > MAX_STOP_STRINGS or not all(
            isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop
        ):
            raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
        if not all(
            isinstance(bias, Real) and abs(float(bias)) <= MAX_BIAS for bias in (self.logit_bias or {}).values()
        ):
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
        if self.tool_choice not in (None, "auto", "none", *names, *(["required"] if names else [])):
            raise InputError(f"tool_choice is {self.tool_choice!r}, but no such tool is given")

    @property
    def functions(self) -> list[Mapping[str, Any]]:
        """The tools, with or without OpenAI's wrapper around each."""
        unwrapped = (tool.get("function", tool) if isinstance(tool, Mapping) else None for tool in self.tools or ())
        return [function if isinstance(function, Mapping) else {} for function in unwrapped]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def constrained(self) -> bool:
        strict = any(function.get("strict") for function in self.functions)
        calls = self.tool_choice not in (None, "auto") or strict or not self.parallel_tool_calls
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
        if isinstance(bias := chosen.get("logit_bias"), Mapping):  # in JSON, the ids are strings
            chosen["logit_bias"] = {int(k) if re.fullmatch("[0-9]{1,18}", str(k)) else k: v for k, v in bias.items()}
        if isinstance(variables := chosen.get("chat_template_kwargs"), Mapping):
            chosen["chat_template_kwargs"] = variables = dict(variables)
            if (think := variables.pop("enable_thinking", None)) is not None:
                chosen.setdefault("think", think)
        # Under a greedy default these filters would do nothing, so asking for one turns sampling on.
        filtered = chosen.get("top_k", 0) not in (0, -1) or chosen.get("min_p") or chosen.get("top_p", 1) != 1
        if filtered and not defaults.get("temperature"):
            chosen.setdefault("temperature", 1.0)
        return cls(**{**defaults, **chosen})
