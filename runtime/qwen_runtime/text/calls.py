"""The ways in which models write a tool call. Each style reads a call, and writes the grammar of one."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwen_runtime.text import schema as schemas
from qwen_runtime.text.schema import Schema

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

Functions = Mapping[str, Schema]  # each tool's parameters, by its name


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallStyle(ABC):
    tagged = True  # whether a call stands between CALL_START and CALL_END. If not, calls are the whole answer.
    opening: str  # how a call's body begins

    @abstractmethod
    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        """None, unless all of the text can be read."""

    @abstractmethod
    def rules(self, rule: str, name: str, parameters: Schema, strict: bool) -> list[str]:
        """llguidance's Lark for the body of a call of this function. The first is named `rule`."""


class JsonCalls(CallStyle):
    """Qwen2.5 and Qwen3: {"name": "f", "arguments": {...}}"""

    opening, arguments_key = "{", "arguments"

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
        start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return [
            f'{rule}: {quoted(start)} {rule}_arguments "}}"',
            f"{rule}_arguments: {schemas.json_rule({'type': 'object', **parameters}, strict)}",
        ]


class BareJsonCalls(JsonCalls):
    """Llama 3: {"name": "f", "parameters": {...}}, with no markers."""

    tagged, arguments_key = False, "parameters"

    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        calls = super().read(body, functions)
        return calls if all(call.name in functions for call in calls) else []  # other JSON is an answer


class XmlCalls(CallStyle):
    """Qwen3-Coder and Qwen3.5: <function=f><parameter=k>value</parameter></function>, a part on each line."""

    opening = "<function="
    _FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
    _NAME = re.compile(r"\s*<parameter=([^<>\n]+)>")
    _VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|\Z))")

    def read(self, body: str, functions: Functions) -> list[ToolCall]:
        if not (function := self._FUNCTION.fullmatch(body.strip())):
            return []
        name, text, position = function[1], function[2].rstrip(), 0
        parameters, arguments = functions.get(name, {}), {}
        while position < len(text):
            if not (key := self._NAME.match(text, position)) or not (end := self._VALUE_END.search(text, key.end())):
                return []
            value = text[key.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[key[1]] = _typed(value, schemas.types_of(schemas.properties(parameters).get(key[1]), parameters))
            position = end.end()
        return [ToolCall(name, arguments)]

    def rules(self, rule: str, name: str, parameters: Schema, strict: bool) -> list[str]:
        steps, rules, required = [], [], schemas.required(parameters)
        for index, (key, schema) in enumerate(schemas.properties(parameters).items()):
            own = f"{rule}_{index}"
            steps.append(f"({quoted(f'<parameter={key}>' + chr(10))} {own})" + "?" * (key not in required))
            rules += _xml_value_rules(own, schema, parameters, strict)
        return [f'{rule}: {quoted(f"<function={name}>" + chr(10))} {" ".join(steps)} "</function>"', *rules]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _call_of(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("no name")
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if not given and value.keys() - {"name", "type", "id"}:
        raise ValueError("the arguments are somewhere else")
    filled = [
        part for part in (json.loads(p) if p and isinstance(p, str) else p for p in given) if part not in (None, "", {})
    ]
    if not all(isinstance(part, dict) and part == filled[0] for part in filled):
        raise ValueError("the arguments are not one object")
    return ToolCall(*_sendable([name, filled[0] if filled else {}]))


def _sendable(value: Any) -> Any:
    """Python reads NaN and lone surrogates, which JSON in UTF-8 cannot carry."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _typed(text: str, types: set[str]) -> Any:
    """XML has only text, so the schema says what it stands for. Templates write True and None as Python does."""
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    try:
        value = _sendable(json.loads(spelled))
    except (ValueError, RecursionError):
        return text
    kind = schemas.type_name(value)
    if kind == "string" or (types and kind not in types and not (kind == "integer" and "number" in types)):
        return text if "string" in types or not types else value
    return value


def _xml_value_rules(rule: str, schema: Any, root: Schema, strict: bool) -> list[str]:
    end, choices, rules = quoted("\n</parameter>\n"), [], []
    for index, branch in enumerate(schemas.branches(schema, root)):
        own, types = f"{rule}_{index}", schemas.types_of(branch, root)
        if (values := schemas.listed_values(branch)) is not None:
            choices += [f"{quoted(value if isinstance(value, str) else json.dumps(value))} {end}" for value in values]
            continue
        if "string" in types or not types:
            choices.append(own.upper())
            limits = [r"~/(?s:.*)<\/parameter>(?s:.*)/", *(schemas.text_patterns(branch) if strict else ["/(?s:.*)/"])]
            rules.append(f"{own.upper()}: ({' & '.join(limits)}) {end}")
        if others := sorted(types - {"string"}):
            choices.append(f"{own} {end}")
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            rules.append(f"{own}: {schemas.json_rule({**branch, **definitions, 'type': others}, strict)}")
    return [f"{rule}: {' | '.join(choices)}", *rules]


def functions_of(functions: Sequence[Mapping[str, Any]]) -> Functions:
    """A tool that leaves out its parameters has none."""
    return {function["name"]: function.get("parameters") or schemas.NO_PARAMETERS for function in functions}
