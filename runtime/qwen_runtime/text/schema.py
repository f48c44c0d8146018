"""What we read of a JSON schema ourselves. Callers send anything, so nothing here trusts a schema's form."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from qwen_runtime.errors import InputError

Schema = Mapping[str, Any]

MAX_DEPTH = 256  # of objects and lists, with references followed
MAX_VALUES = 200_000
MAX_REPEATS = 2048  # and groups, in one pattern: the work at a token can grow as their square
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# One fixed layout: given free whitespace, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_BRANCHES = 256
_LOOSE_DEPTH = 4


def json_rule(schema: Schema, strict: bool = True) -> str:
    check_size(schema)
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": not strict}}, allow_nan=False)


def check_size(root: Schema) -> None:
    """Walks as the compiler does: depth first, and into each reference once."""
    pending: list[tuple[Any, int]] = [(root, 1)]
    followed, count = set(), 0
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"the schema nests over {MAX_DEPTH} levels deep, counting through $ref; flatten it")
        if isinstance(value, Mapping):
            keyed = value.get("patternProperties")
            for pattern in [value.get("pattern"), *(keyed if isinstance(keyed, Mapping) else ())]:
                check_pattern(pattern if isinstance(pattern, str) else "")
            # Definitions come last, so that each is first met through a reference to it.
            inner = [value[key] for key in sorted(value, key=lambda key: key not in ("$defs", "definitions"))]
            if isinstance(reference := value.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                inner.append(_target(reference, root))
        else:
            inner = list(value) if isinstance(value, list | tuple) else []
        if (count := count + len(inner)) > MAX_VALUES:
            raise InputError(f"the schema has over {MAX_VALUES} values; send a smaller one")
        pending += [(item, depth + 1) for item in inner]


def check_pattern(pattern: str) -> None:
    if (count := sum(map(pattern.count, "?*+{("))) > MAX_REPEATS:
        raise InputError(f"a pattern has {count} repeats and groups, and the limit is {MAX_REPEATS}; simplify it")


def properties(schema: Schema) -> dict[str, Any]:
    """Those that are named, required ones included."""
    listed = dict(schema["properties"]) if isinstance(schema.get("properties"), Mapping) else {}
    return listed | {name: True for name in required(schema) if name not in listed}


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The plain schemas of which a value must fit one."""
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        if not isinstance(part := pending.pop(), Mapping):
            yield {}
            continue
        key = next((key for key in ("anyOf", "oneOf", "allOf") if isinstance(part.get(key), list)), "$ref")
        inner = [_target(part[key], root)] if isinstance(part.get(key), str) else part.get(key)
        if not isinstance(inner, list) or (key == "allOf" and len(inner) != 1):
            yield part
            continue
        rest = {name: value for name, value in part.items() if name != key}
        pending += [{**item, **rest} if isinstance(item, Mapping) else rest for item in reversed(inner)]


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that it names or implies. None stands for any."""
    types: set[str] = set()
    for branch in branches(schema, root):
        named = branch.get("type") or ("object" if "properties" in branch else "array" if "items" in branch else [])
        types |= {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
        types |= set(map(type_name, listed_values(branch) or []))
    return types


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def text_patterns(schema: Schema) -> list[str]:
    """Lark terminals that a string must all match, where it is written with no quotes."""
    if unknown := [key for key in ("format", "allOf", "not", "if") if key in schema]:
        raise InputError(
            f"this model writes strings bare, so {unknown[0]} cannot be enforced; make the tool not strict"
        )
    longest = int(schema["maxLength"]) if "maxLength" in schema else ""
    patterns = [f"/(?s:.){{{int(schema.get('minLength', 0))},{longest}}}/"]
    if pattern := str(schema.get("pattern", "")):
        check_pattern(pattern)
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
        patterns.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'))}){after}/")
    return patterns


def loosened(schema: Any, root: Schema, depth: int = _LOOSE_DEPTH) -> dict[str, Any]:
    """Its types, names and listed values alone, which can always be enforced."""
    known = {*_TYPE_NAMES.values(), "null"}
    loose: dict[str, Any] = {"type": types} if (types := sorted(types_of(schema, root) & known)) else {}
    if not isinstance(schema, Mapping) or depth == 0:
        return loose
    if values := listed_values(schema):
        return {"enum": values}
    if inner := properties(schema):
        loose["properties"] = {name: loosened(part, root, depth - 1) for name, part in inner.items()}
        loose |= {"required": required(schema), "additionalProperties": False}
    if "items" in schema:
        loose["items"] = loosened(schema["items"], root, depth - 1)
    return loose


def _target(reference: str, root: Schema) -> Any:
    """What a pointer within the schema names, or None."""
    with suppress(LookupError, TypeError, ValueError):
        value: Any = root
        for step in unquote(reference).split("/")[1:]:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        return value if reference.startswith("#") else None
    return None
