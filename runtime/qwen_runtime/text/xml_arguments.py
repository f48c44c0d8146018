"""Read the <parameter=name>value</parameter> elements of a call. They hold only text, so the schema gives the types."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from qwen_runtime.text import schema as schemas
from qwen_runtime.text.schema import Schema

_END = "</parameter>"
_START = re.compile(r"(\n?)[ \t]*<parameter=([^<>\n]+)>")
_VALUE_END = re.compile(rf"{_END}\s*(?=<parameter=|\Z)")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_WORDS = _JSON_WORDS | {"True": True, "False": False, "None": None}  # templates write them as Python does
_LOOSE_WORDS = _JSON_WORDS | {"none": None, "": None, "yes": True, "no": False, "1": True, "0": False}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)  # Python's parser raises the last


def read(text: str, parameters: Schema) -> dict[str, Any] | None:
    """None if it is not a list of parameters."""
    branches = schemas.branches(parameters, parameters)
    names = {name for branch in branches for name in schemas.properties(branch)}
    if (texts := _split(text.lstrip(), None if any(map(schemas.others, branches)) else names)) is None:
        return None
    branches = [branch for branch in branches if _is_meant(branch, texts, parameters)] or branches
    arguments = {}
    for name, value in texts.items():
        known = [own for branch in branches if (own := schemas.property_of(branch, name)) is not True]
        arguments[name] = _typed(value, schemas.branches({"anyOf": known}, parameters))
    return arguments


def _split(text: str, names: Collection[str] | None) -> dict[str, str] | None:
    """Models sometimes leave out an end tag. Then the value runs to another of the `names`, or to the end."""
    texts: dict[str, str] = {}
    position = 0
    while position < len(text):
        if not (start := _START.match(text, position)):
            return None
        close = _VALUE_END.search(text, start.end())
        end, position = close.span() if close else (len(text), len(text))
        for inner in _START.finditer(text, start.end(), end):
            is_new = (names is None or inner[2] in names) and inner[2] != start[2] and inner[2] not in texts
            in_a_line = text.startswith("\n", start.end()) and not inner[1]
            # A tag is only quoted if it has an end tag of its own, or if the real one follows.
            is_quoted = _END in text[inner.end() : end] or f"<parameter={inner[2]}>" in text[end:]
            if is_new and not in_a_line and not is_quoted:
                close, end, position = None, inner.end(1), inner.start()
                break
        value = text[start.end() : end]
        if not close and (_END in value or "<function=" in value):  # where it ends is anyone's guess
            return None
        texts[start[2]] = value.removeprefix("\n").removesuffix("\n")
    return texts


def _is_meant(branch: Schema, texts: dict[str, str], root: Schema) -> bool:
    """Of several forms of the arguments, those that are required or have listed values tell which."""
    for name, text in texts.items():
        own = schemas.branches(schemas.property_of(branch, name), root)
        if all(map(schemas.listed_values, own)) and not any(_fits(_typed(text, own), item) for item in own):
            return False
    return texts.keys() >= set(schemas.required(branch))


def _typed(text: str, branches: list[Schema]) -> Any:
    listed = [branch for branch in branches if schemas.listed_values(branch)]
    if any(_fits(text, branch) for branch in listed):
        return text
    may_be_text = any(_fits(text, branch) for branch in branches)
    for value in _readings(text.strip(), loosely=not may_be_text):
        fitting = [branch for branch in (listed if isinstance(value, str) else branches) if _fits(value, branch)]
        if fitting:
            is_whole = isinstance(value, float) and value.is_integer()
            return int(value) if is_whole and "integer" in schemas.types_of(fitting[0]) else value
    if may_be_text or any("string" in schemas.types_of(branch) for branch in listed):
        return text
    return next(_readings(text.strip(), loosely=False), text)  # the tool can say what is wrong with it


def _readings(text: str, loosely: bool) -> Iterator[Any]:
    """What it may stand for, the likeliest first. Only `loosely` do 007 and no stand for anything."""
    if text in _WORDS:
        yield _WORDS[text]
    readers: list[Any] = [json.JSONDecoder(strict=False).decode]
    if loosely:
        readers += [int, float]
    if loosely or text.startswith(("[", "{")):
        readers.append(_python_literal)
    for reader in readers:
        with suppress(*_UNREADABLE):
            yield (value := schemas.sendable(reader(text)))
            if loosely and isinstance(value, str):  # it was encoded twice
                yield from _readings(value.strip(), loosely)
                return
    if loosely:
        yield _LOOSE_WORDS.get(text.lower(), text)


def _python_literal(text: str) -> Any:
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _fits(value: Any, branch: Schema) -> bool:
    """By its type and any listed values."""
    if values := schemas.listed_values(branch):
        return any(value == item and isinstance(value, bool) == isinstance(item, bool) for item in values)
    kinds = {schemas.type_name(value)}
    if kinds == {"integer"} or (isinstance(value, float) and value.is_integer()):
        kinds = {"integer", "number"}
    return not (types := schemas.types_of(branch)) or bool(kinds & types)
