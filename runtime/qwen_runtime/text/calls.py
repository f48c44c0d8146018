"""The ways in which models write a tool call. Each style reads a call, and writes the grammar of one."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwen_runtime.text import call_grammar, xml_arguments
from qwen_runtime.text import schema as schemas
from qwen_runtime.text.call_grammar import quoted
from qwen_runtime.text.schema import Schema, as_json, sendable

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

Functions = Mapping[str, Schema]  # each tool's parameters, by its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallStyle(ABC):
    name: str  # in an export's metadata
    tagged = True  # whether a call stands between CALL_START and CALL_END. If not, calls are the whole answer.
    opening: str  # how a call's body begins

    @abstractmethod
    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        """Empty, unless all of the text can be read."""

    @abstractmethod
    def rules(self, rule: str, name: str, parameters: Schema, strict: bool) -> list[str]:
        """llguidance's Lark for the body of a call of this function. The first is named `rule`."""


class JsonCalls(CallStyle):
    """Qwen2.5 and Qwen3: {"name": "f", "arguments": {...}}"""

    name, opening, arguments_key = "json", "{", "arguments"

    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        calls, rest = [], body.strip()
        try:
            while rest:
                value, end = json.JSONDecoder(strict=False).raw_decode(rest)  # models put real newlines in strings
                calls.append(_call_of(value))
                rest = rest[end:].lstrip().removeprefix(";").lstrip()
        except (ValueError, RecursionError):
            return []
        return calls

    def rules(self, rule: str, name: str, parameters: Schema, strict: bool) -> list[str]:
        start = f'{{"name": {as_json(name)}, "{self.arguments_key}": '
        return [f'{rule}: {quoted(start)} {rule}a "}}"', *call_grammar.json_arguments(f"{rule}a", parameters, strict)]


class BareJsonCalls(JsonCalls):
    """Llama 3: {"name": "f", "parameters": {...}}, with no markers."""

    name, tagged, arguments_key = "bare_json", False, "parameters"

    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        calls = super().read(body, functions)
        return calls if all(call.name in functions for call in calls) else []  # other JSON is an answer


class XmlCalls(CallStyle):
    """Qwen3-Coder and Qwen3.5: <function=f><parameter=k>value</parameter></function>, a part on each line."""

    name, opening = "xml", "<function="
    _FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)

    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        if not (function := self._FUNCTION.fullmatch(body.strip())):
            return []
        arguments = xml_arguments.read(function[2], functions.get(function[1], {}))
        return [] if arguments is None else [ToolCall(function[1], arguments)]

    def rules(self, rule: str, name: str, parameters: Schema, strict: bool) -> list[str]:
        start = quoted(f"<function={name}>\n")
        return [f"{rule}: {start} {rule}a", *call_grammar.xml_arguments(f"{rule}a", parameters, strict)]


def _call_of(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("no name")
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if not given and value.keys() - {"name", "type", "id"}:
        raise ValueError("the arguments are somewhere else")
    decoded = (json.loads(part) if part and isinstance(part, str) else part for part in given)
    filled = [part for part in decoded if part not in (None, "", {})]
    if not all(isinstance(part, dict) and part == filled[0] for part in filled):
        raise ValueError("the arguments are not one object")
    return ToolCall(*sendable([name, filled[0] if filled else {}]))


def functions_of(functions: Sequence[Mapping[str, Any]]) -> Functions:
    """A tool that leaves out its parameters has none."""
    return {function["name"]: function.get("parameters") or schemas.NO_PARAMETERS for function in functions}
