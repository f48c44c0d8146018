"""A schema, tools and a call that several tests share."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "北京"]}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "hotel")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "</tool_call>"}}\n</tool_call>'


def fits_schema(value):
    return value.keys() == {"city", "days"} and value["city"] in ("Paris", "北京") and value["days"] in range(1, 10)


def chain_of_references(length):
    links = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


# Each with the words of its refusal.
RUINOUS_CONSTRAINTS = [
    ({"json_schema": chain_of_references(1500)}, "256 levels"),
    ({"json_schema": {"enum": list(range(300_000))}}, "200000 values"),
    (
        {"json_schema": {"allOf": [{"anyOf": [{"required": [f"{n}{c}"]} for c in "ab"]} for n in range(40)]}},
        "too complex",
    ),
    ({"regex": "a?" * 100_000}, "limit is 2048"),
    ({"json_schema": {"type": "string", "pattern": "b" + "(a|)" * 50_000}}, "limit is 2048"),
    ({"regex": "a" * 300_000}, "limit is 262144"),
]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
RUINOUS_TEMPLATES = [
    (LOOP.replace("BODY", ""), "over 2 seconds"),
    ("{% set x %}" + LOOP.replace("BODY", "word" * 999) + "{% endset %}", "characters"),
    ("{% set n = namespace(s='a') %}" + LOOP.replace("BODY", "{% set n.s = n.s ~ n.s %}"), "characters"),
    ("{{ 'a' * 10**10 }}", "characters"),
    ("{{ 9 ** (9 ** 9) }}", "characters"),
    ("{{ 'a' | center(10**10) }}", "characters"),
    ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "over 2 seconds"),
]
