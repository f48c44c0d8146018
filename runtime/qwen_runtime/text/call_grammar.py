"""The arguments of a call, in llguidance's Lark. They come in any order: a model that is held to one loses some.

The names of rules are short, since a grammar's size is limited and an agent may have hundreds of tools.
"""

from collections.abc import Callable, Sequence
from typing import Any

from qwen_runtime.text import schema as schemas
from qwen_runtime.text.schema import Schema, as_json

# Given a rule's name, a value's schema and the ways in which it may end, a rule <name>_<index> for each of those.
ValueRules = Callable[[str, Any, Sequence[str]], list[str]]

_BITS = 63  # of a rule's parameter, which notes the arguments that have come
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_XML_ENDS = (r"/\n(<\/parameter>\n)?<parameter=/", r'"\n</parameter>\n</function>"')
_XML_TEXT = r"~/(?s:.*)<\/parameter>(?s:.*)/ & ~/((?s:.*)\n)?<parameter=(?s:.*)/"
_PYTHON_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}  # as templates write them

quoted = as_json  # a string in Lark is written as in JSON


def json_arguments(rule: str, root: Schema, strict: bool) -> list[str]:
    """A strict tool's keys keep the schema's order, and so do those of a schema that is more than a list of them."""
    schemas.check_size(root)
    plain, *more = schemas.branches(root, root)
    if strict or more or plain.keys() - _PLAIN_OBJECT or len(schemas.properties(plain)) < 2:
        return [f"{rule}: {schemas.json_rule({'type': 'object', **root}, strict)}"]

    def values(name: str, schema: Any, ends: Sequence[str]) -> list[str]:
        value = f"{name}: {schemas.json_rule(schemas.standing_alone(schema, root), strict)}"
        return [value, *(f"{name}_{index}: {name} {end}" for index, end in enumerate(ends))]

    plain = {"additionalProperties": True, **plain}
    members = _members(
        f"{rule}_0", plain, values, lambda key: quoted(key)[1:-1], r'/[^"\\\x00-\x1f]+/', '": ', (r'", \""', '"}"')
    )
    return [rf'{rule}: "{{\"" {rule}_0' + ("" if schemas.required(plain) else ' | "{}"'), *members]


def xml_arguments(rule: str, root: Schema, strict: bool) -> list[str]:
    """Up to the end of the function."""
    schemas.check_size(root)

    def values(name: str, schema: Any, ends: Sequence[str]) -> list[str]:
        return _xml_values(name, schemas.branches(schema, root), ends, root, strict)

    forms, rules = [], []
    for index, plain in enumerate(schemas.branches(root, root)):
        if members := _members(f"{rule}_{index}", plain, values, str, r"/[^<>\n]+/", ">\n", _XML_ENDS):
            forms.append(f'"<parameter=" {rule}_{index}')
        if not schemas.required(plain):
            forms.append('"</function>"')
        rules += members
    return [f"{rule}: {' | '.join(forms)}", *rules]


def _members(
    rule: str,
    plain: Schema,
    values: ValueRules,
    spell: Callable[[str], str],
    any_key: str,
    after_key: str,
    ends: Sequence[str],
) -> list[str]:
    """One or more of an object's keys and values: the required ones, and each named one at most once.

    The first of the `ends` leads to another key, and the second closes the object.
    """
    needed = dict.fromkeys(schemas.required(plain))
    named = {key: inner for key, inner in (needed | schemas.properties(plain)).items() if inner is not False}
    members = [(quoted(spell(key) + after_key), inner) for key, inner in named.items()]  # the required ones first
    rules, others = [], schemas.others(plain)
    patterns = {pattern: schemas.text_patterns({"pattern": pattern})[-1] for pattern in others if pattern is not None}
    for pattern, inner in others.items():
        limits = [patterns[pattern]] if pattern is not None else [f"~{other}" for other in patterns.values()]
        limits += [f"~({' | '.join(quoted(spell(key)) for key in named)})"] if named else []
        members.append((terminal := f"{rule}k{len(members)}".upper(), inner))
        rules.append(f"{terminal}: ({' & '.join([any_key, *limits])}) {quoted(after_key)}")

    in_order = max(0, len(needed) - _BITS)  # required ones that no bit is left for
    noted, required = min(len(named) - in_order, _BITS), len(needed) - in_order
    first, ways = [], []
    for index, (key, inner) in enumerate(members):
        rules += values(own := f"{rule}v{index}", inner, ends)
        if (bit := index - in_order) < 0:
            first.append(f"{key} {own}_0")
            continue
        unused, after = (f"bit_clear({bit})", f"set_bit({bit})") if bit < noted else ("true", "_")
        more = f"bit_count_lt(_, {noted - 1})" if len(members) - in_order == noted else "true"
        done = f"bit_count_ge([0:{required}], {required - 1 if bit < required else required})" if required else "true"
        ways.append(f"{key} {own}_0 {rule}r::{after} %if and({unused}, {more})")
        ways.append(f"{key} {own}_1 %if and({unused}, {done})")
    if not ways:
        return []
    return [f"{rule}: {' '.join(first)} {rule}r::0x0", f"{rule}r::_ : {' | '.join(ways)}", *rules]


def _xml_values(rule: str, branches: list[Schema], ends: Sequence[str], root: Schema, strict: bool) -> list[str]:
    """Text is one terminal with its end, since the lexer takes the longest match and never goes back."""
    texts, choices, rules = [], [], []
    for index, branch in enumerate(branches):
        types, listed = schemas.types_of(branch), schemas.listed_values(branch)
        words = listed or [word for name in sorted(types) for word in _PYTHON_WORDS.get(name, [])]
        choices += [quoted(str(word)) for word in words if not isinstance(word, list | tuple | dict)]
        choices += [quoted(as_json(word)) for word in words if not isinstance(word, str)]
        if listed:
            continue
        if "string" in types or not types:
            texts.append(f"({' & '.join([_XML_TEXT, *(schemas.text_patterns(branch) if strict else ['/(?s:.*)/'])])})")
        if others := sorted(types - {"string", *_PYTHON_WORDS}):
            choices.append(own := f"{rule}j{index}")
            alone = schemas.standing_alone({**branch, "type": others}, root)
            rules.append(f"{own}: {schemas.json_rule(alone, strict)}")
    for index, end in enumerate(ends):
        ways = [f"({' | '.join(dict.fromkeys(choices))}) {end}"] if choices else []
        if texts:
            ways.append(terminal := f"{rule}_{index}".upper())
            rules.append(f"{terminal}: ({' | '.join(texts)}) {end}")
        rules.append(f"{rule}_{index}: {' | '.join(ways)}")
    return rules
