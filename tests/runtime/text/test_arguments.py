"""The arguments of a call, as models really write them, whether or not a constraint holds them."""

import itertools
import json

import pytest

from qwen_runtime import ToolCall
from qwen_runtime.engine import trial
from qwen_runtime.text.calls import XmlCalls
from schemas import SCHEMA, fits_schema
from scripted import script
from templates import TEMPLATES, model_with

STRING, INTEGER, BOOLEAN, NULL = ({"type": name} for name in ("string", "integer", "boolean", "null"))
NOTE = {"properties": {"path": STRING, "text": STRING}, "required": ["path", "text"]}
UNCLOSED = "<parameter=path>\nnotes.txt\n<parameter=text>\nbuy milk\n</parameter>\n"
DEFINITIONS = {"$defs": {"n": INTEGER, "s": {"$anchor": "s"} | STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}}


def elements(values):
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())


def read(body, schema):
    return [call.arguments for call in XmlCalls().read(f"<function=f>\n{body}</function>", {"f": schema})]


@pytest.fixture
def forced(tiny, monkeypatch):
    """The arguments of the call that a model makes under a constraint, when it means to write this."""
    monkeypatch.setattr(trial, "faults_of", lambda grammars: list(map(trial._fault, grammars)))  # with no process each

    def run(body, schema, strict=False, style="xml"):
        model = model_with(monkeypatch, tiny, chat_template=TEMPLATES[style].replace("| tojson }}<|", "| length }}<|"))
        text = f"<function=f>\n{body}</function>" if style == "xml" else f'{{"name": "f", "arguments": {body}}}'
        script(model, [f"<tool_call>\n{text}\n</tool_call>"])
        tool = {"name": "f", "parameters": schema, "strict": strict}
        return [call.arguments for call in model.generate("hi", tools=[tool], tool_choice="f").tool_calls]

    return run


@pytest.mark.parametrize("schema", [NOTE, {}])
@pytest.mark.parametrize(
    "body",
    [
        UNCLOSED,
        UNCLOSED.replace("\n", ""),
        UNCLOSED.replace("</parameter>\n", ""),
        "<parameter=path>\nnotes.txt\n</parameter>\n<parameter=text>\nbuy milk\n",
    ],
)
def test_an_end_tag_may_be_missing(body, schema):
    assert read(body, schema) == [{"path": "notes.txt", "text": "buy milk"}]


def test_an_end_tag_may_be_missing_under_a_constraint(forced):
    assert forced(UNCLOSED, NOTE) == [{"path": "notes.txt", "text": "buy milk"}]


def test_a_call_with_no_last_end_tag_does_not_swallow_the_next(tiny, monkeypatch):
    model = model_with(monkeypatch, tiny, chat_template=TEMPLATES["xml"])
    bodies = ["<parameter=path>\na\n", elements({"path": "b"})]
    script(model, [f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>\n" for body in bodies])
    calls = model.generate("hi", tools=[{"name": "f", "parameters": NOTE}]).tool_calls
    assert calls == [ToolCall("f", {"path": "a"}), ToolCall("f", {"path": "b"})]


@pytest.mark.parametrize(
    "values",
    [
        {"text": "Write <parameter=path> first."},
        {"text": "Like so:\n<parameter=other>\n1"},
        {"text": "Like so:\n<parameter=path>\n1\n</parameter>\nand so on"},
        {"text": "Like so:\n<parameter=path>\n1", "path": "a"},
        {"path": "a", "text": "Like so:\n<parameter=path>\n1"},
    ],
)
def test_a_tag_that_is_only_quoted_stays_text(values):
    assert read(elements(values), NOTE) == [values]


@pytest.mark.parametrize(
    ("schema", "spellings", "value"),
    [
        (BOOLEAN, ["true", "True", "TRUE", " true ", '"true"', "1"], True),
        (INTEGER, ["7", "7.0", "+7", "007", '"7"', "0.7e1"], 7),
        (INTEGER, ["seven"], "seven"),
        ({"type": "int"}, ["7"], 7),
        ({"type": "number"}, [".5", "5e-1", '"0.5"'], 0.5),
        ({"type": "number"}, ["nan"], "nan"),
        ({"type": "array"}, ['["a", true]', "['a', True]", "('a', true)", '"[\\"a\\", true]"'], ["a", True]),
        ({"type": "object"}, ["{'k': None}", "\"{'k': None}\"", '{"k": null,}'], {"k": None}),
        ({"type": "object"}, ['{"k": "a\nb"}'], {"k": "a\nb"}),
        ({"type": ["integer", "null"]}, ["null", "None", "NULL", "none", ""], None),
        ({"anyOf": [STRING, NULL]}, ["null", "None"], None),
        (STRING | {"nullable": True}, ["null"], None),
        (STRING, ["null"], "null"),
        ({"type": "STRING"}, ["12"], "12"),
        ({"oneOf": [STRING, INTEGER]}, ["12"], 12),
        ({"oneOf": [STRING, INTEGER]}, ["007"], "007"),
        ({"anyOf": [{"const": "auto"}, INTEGER]}, ["+7"], 7),
        ({"anyOf": [NULL, {}]}, ["12"], 12),
        ({"enum": ["1", 2]}, ["1", '"1"'], "1"),
        ({"enum": ["1", 2]}, ["2"], 2),
        ({"enum": ["None", None]}, ["None"], "None"),
        ({"type": ["string", "integer"], "const": "12"}, ["12"], "12"),
        ({"allOf": [{"$ref": "#/$defs/s"}, {"minLength": 1}]}, ["12"], "12"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, ["12"], "12"),
        ({"allOf": [{"type": "number"}, {"$ref": "#/$defs/n"}]}, ["12.0"], 12),
        ({"$ref": "#s"}, ["12"], "12"),
        ({"$ref": "#/$defs/loop"}, ["12"], 12),
        ({"pattern": "^[0-9]+$"}, ["12"], "12"),
    ],
)
def test_a_value_is_typed_as_its_schema_says(schema, spellings, value):
    for text in spellings:
        assert json.dumps(read(elements({"k": text}), {"properties": {"k": schema}} | DEFINITIONS)) == json.dumps(
            [{"k": value}]
        )


PAIR = {"properties": {"s": STRING, "n": INTEGER}}
OTHER = {"properties": {"s": INTEGER, "n": STRING, "x": STRING}, "required": ["x"]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/pair", "definitions": {"pair": PAIR}},
        {"allOf": [{"properties": {"s": STRING}}, {"properties": {"n": INTEGER}}]},
        {"anyOf": [OTHER, PAIR]},
        {
            "oneOf": [
                {"properties": {"s": INTEGER, "n": {"const": 2}}},
                {"properties": {"s": STRING, "n": {"const": 1}}},
            ]
        },
        {"properties": {"n": INTEGER}, "additionalProperties": STRING},
        {"patternProperties": {"^s": STRING, "^n": INTEGER}},
    ],
)
def test_the_parameters_may_be_named_anywhere_in_the_schema(forced, schema, strict):
    values = {"s": "1", "n": 1}
    assert read(elements(values), schema) == forced(elements(values), schema, strict) == [values]


def test_a_forced_call_keeps_what_a_free_one_would(forced):
    assert forced(elements({"any": "thing"}), {"type": "object"}) == [{"any": "thing"}]
    kinds = {"b": BOOLEAN, "o": {"type": ["integer", "null"]}, "l": {"items": {"$ref": "#/properties/b"}}}
    values = {"b": True, "o": None, "l": []}
    assert forced(elements(values), {"properties": kinds}, strict=True) == [values]
    unenforceable = {"properties": {"l": {"type": "array", "uniqueItems": True}}}
    assert forced(elements({"l": [1]}), {"$ref": "#/$defs/a", "$defs": {"a": unenforceable}}) == [{"l": [1]}]


@pytest.mark.parametrize("style", ["xml", "qwen"])
def test_arguments_come_in_any_order(forced, style):
    schema = {"properties": {"s": STRING, "n": INTEGER, "b": BOOLEAN}, "required": ["n"]}
    for pairs in [*itertools.permutations([("s", "x"), ("n", 1), ("b", False)]), [("n", 1)]]:
        body = elements(dict(pairs)) if style == "xml" else json.dumps(dict(pairs))
        assert forced(body, schema, style=style) == [dict(pairs)]


@pytest.mark.parametrize("required", [0, 66])
def test_a_tool_may_have_very_many_parameters(forced, required):
    names = [f"p{number}" for number in range(70)]
    schema = {"properties": dict.fromkeys(names, BOOLEAN), "required": names[:required]}
    values = dict.fromkeys([*names[:3], "p69", "p67", *reversed(names[:required])], True)
    assert forced(json.dumps(values), schema, style="qwen") == [values]


@pytest.mark.parametrize("style", ["xml", "qwen"])
def test_random_weights_give_each_required_argument_once(tiny, monkeypatch, style):
    model = model_with(monkeypatch, tiny, chat_template=TEMPLATES[style])
    for seed in range(6):
        result = model.generate(
            "hi", tools=[{"name": "f", "parameters": SCHEMA}], tool_choice="f", temperature=2, seed=seed
        )
        assert fits_schema(result.tool_calls[0].arguments)
        assert result.text.count("city") == result.text.count("days") == 1
