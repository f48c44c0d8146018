"""What we read of a JSON schema ourselves. Callers send anything, so nothing here trusts a schema's form."""

import json
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from qwen_runtime.errors import InputError
from qwen_runtime.options import whole

Schema = Mapping[str, Any]

MAX_DEPTH = 256  # of objects and lists, with references followed
MAX_VALUES = 200_000
MAX_REPEATS = 2048  # and groups, in one pattern: the work at a token can grow as their square
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# One fixed layout: given free whitespace, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_TYPES = {name: name for name in (*_TYPE_NAMES.values(), "null")} | {k.__name__: v for k, v in _TYPE_NAMES.items()}
_IMPLIED_TYPES = {
    "object": {"properties", "additionalProperties", "patternProperties", "required"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
}
_COUNTS = {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {*_DEFINITIONS, "$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"}
_MOST_STEPS = 1024  # in listing one schema's branches
_LOOSE_DEPTH = 4


def json_rule(schema: Schema, strict: bool = True) -> str:
    check_size(schema)
    return "%json " + json.dumps(
        {**_with_whole_counts(schema), "x-guidance": _LAYOUT | {"lenient": not strict}}, allow_nan=False
    )


def _with_whole_counts(value: Any, key: str = "") -> Any:
    """JSON Schema takes 12.0 for 12, and many clients write every number so. The compiler does not."""
    if isinstance(value, Mapping):
        return {name: _with_whole_counts(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_whole_counts(item) for item in value]
    return whole(value) if key in _COUNTS else value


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
            inner = [value[key] for key in sorted(value, key=lambda key: key not in _DEFINITIONS)]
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


def others(schema: Schema) -> dict[str | None, Any]:
    """The schemas of the properties that it invites but does not name: by pattern, and under None the rest."""
    patterns = schema.get("patternProperties")
    found: dict[str | None, Any] = dict(patterns) if isinstance(patterns, Mapping) else {}
    found[None] = schema.get("additionalProperties", not found and "properties" not in schema)
    return {pattern: inner for pattern, inner in found.items() if inner is not False}


def property_of(schema: Schema, name: str) -> Any:
    if (named := properties(schema).get(name, True)) is not True:
        return named
    rest = others(schema)
    matching = [inner for pattern, inner in rest.items() if pattern is not None and _may_match(pattern, name)]
    return {"anyOf": matching} if matching else rest.get(None, True)


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The plain schemas of which a value must fit one: references are followed, and the parts of an allOf joined."""
    found: list[Schema] = []
    pending: deque[tuple[Schema, list[Any], list[str]]] = deque([({}, [schema], [])])  # joined, to join, followed
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        plain, parts, followed = pending.popleft()
        part = parts[0] if isinstance(parts[0], Mapping) else {}
        key = next((key for key in ("nullable", "$ref", "allOf", "anyOf", "oneOf") if key in part), "")
        inner, own, rest = part.get(key), {name: part[name] for name in part if name != key}, parts[1:]
        if key == "nullable" and inner is True:  # OpenAPI's word
            pending += [(plain, [item, *rest], followed) for item in (own, {"type": "null"})]
        elif key == "$ref" and isinstance(inner, str) and inner not in followed:
            pending.append((plain, [own, _target(inner, root), *rest], [*followed, inner]))
        elif key in ("allOf", "anyOf", "oneOf") and isinstance(inner, list):
            ways = [inner] if key == "allOf" else [[item] for item in inner[:_MOST_STEPS] if item is not False]
            pending += [(plain, [*way, own, *rest] if own else [*way, *rest] or [{}], followed) for way in ways]
        elif key:
            pending.append((plain, [own, *rest], followed))
        elif (joined := _joined(plain, own)) is not None:
            if rest:
                pending.append((joined, rest, followed))
            else:
                found.append(joined)
    return found or [{}]


def as_one_object(root: Schema) -> Schema:
    """One that takes the properties of any of its branches."""
    first, *more = parts = branches(root, root)
    if not more:
        return first
    named: dict[str, Any] = {}
    for name, inner in (item for part in parts for item in properties(part).items()):
        named.setdefault(name, {"anyOf": []})["anyOf"].append(inner)
    needed = [name for name in required(first) if all(name in required(part) for part in more)]
    return {"properties": named, "required": needed, "additionalProperties": any(map(others, parts))}


def standing_alone(part: Any, root: Schema) -> dict[str, Any]:
    """A part of the root, with all that it refers to as definitions of its own."""
    references: list[str] = []

    def moved(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return list(map(moved, value)) if isinstance(value, list | tuple) else value
        copy = {key: moved(item) for key, item in value.items()}
        if isinstance(reference := copy.get("$ref"), str) and _target(reference, root) is not None:
            if reference not in references:
                references.append(reference)
            copy["$ref"] = f"#/$defs/{references.index(reference)}"
        return copy

    def without_notes(schema: Any) -> Any:
        return {key: schema[key] for key in schema if key not in _NOTES} if isinstance(schema, Mapping) else schema

    alone: dict[str, Any] = moved(without_notes(part)) if isinstance(part, Mapping) else {}
    # The list grows while it is read.
    definitions = {str(n): moved(without_notes(_target(name, root))) for n, name in enumerate(references)}
    return alone | {"$defs": definitions} if definitions else alone


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def types_of(plain: Schema) -> set[str]:
    """The JSON types that a branch names or implies. Empty if any will do."""
    if values := listed_values(plain):
        return set(map(type_name, values))
    return _named_types(plain) or {name for name, keys in _IMPLIED_TYPES.items() if keys & plain.keys()}


def as_json(value: Any) -> str:
    """With its letters as they are, which is how models read and write them."""
    return json.dumps(value, ensure_ascii=False)


def sendable(value: Any) -> Any:
    """Raises ValueError for NaN and lone surrogates, which Python reads and JSON in UTF-8 cannot carry."""
    return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())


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
    types = [types_of(branch) for branch in branches(schema, root)]
    loose: dict[str, Any] = {"type": sorted(set().union(*types))} if all(types) else {}
    if not isinstance(schema, Mapping) or depth == 0:
        return loose
    if values := listed_values(schema):
        return {"enum": values}
    if (inner := properties(schema)) or "properties" in schema:
        loose["properties"] = {name: loosened(part, root, depth - 1) for name, part in inner.items()}
        loose |= {"required": required(schema), "additionalProperties": bool(others(schema))}
    if "items" in schema:
        loose["items"] = loosened(schema["items"], root, depth - 1)
    return loose


def _named_types(schema: Schema) -> set[str]:
    """Tools that are written by hand also use capitals, and Python's names."""
    names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return {_TYPES[name.lower()] for name in names if isinstance(name, str) and name.lower() in _TYPES}


def _joined(first: Schema, second: Schema) -> Schema | None:
    """What fits both, or None if nothing can. Limits that both set stay in an allOf."""
    both = {key: value for key, value in {**second, **first}.items() if key not in _NOTES}
    for key in [key for key in both if key in second and both[key] != second[key]]:
        if key == "type":
            kinds = _named_types(first), _named_types(second)
            both[key] = sorted(set.intersection(*(k | {"integer"} if "number" in k else k for k in kinds)))
        elif key == "enum":
            both[key] = [value for value in listed_values(first) or () if value in (listed_values(second) or ())]
        elif key == "required":
            both[key] = required(first) + required(second)
        elif key == "properties":
            ours, theirs = properties(first), properties(second)
            both[key] = ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs}
        else:
            both["allOf"] = [*both.get("allOf", []), {key: second[key]}]
    return None if [] in (both.get("type"), both.get("enum")) else both


def _may_match(pattern: str, name: str) -> bool:
    """A pattern that could take long to match is not tried."""
    if len(name) > 64 or "(" in pattern or sum(map(pattern.count, "?*+{")) > 3:
        return True
    with suppress(re.error, OverflowError):
        return bool(re.search(pattern, name))
    return True


def _target(reference: str, root: Schema) -> Any:
    """What a pointer within the schema names, or a definition's anchor or id. Otherwise None."""
    if reference != "#" and not reference.startswith("#/"):
        defined = [item for key in _DEFINITIONS if isinstance(root.get(key), Mapping) for item in root[key].values()]
        named = (item for item in defined if isinstance(item, Mapping))
        return next((item for item in named if reference in (item.get("$id"), f"#{item.get('$anchor')}")), None)
    with suppress(LookupError, TypeError, ValueError):
        value: Any = root
        for step in unquote(reference).split("/")[1:]:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        return value
    return None
