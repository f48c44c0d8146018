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
