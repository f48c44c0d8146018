"""Constrained output."""

import json
import re

import pytest

from qwen_runtime import InputError, ToolCall
from qwen_runtime.cli.generate import main
from recommended import tiny as tiny
from schemas import CALL, SCHEMA, TOOLS, chain_of_references, fits_schema
from scripted import script, spy_on_steps
from templates import model_with


@pytest.mark.parametrize("seed", range(4))
def test_random_weights_obey_a_schema_and_a_regex(model, seed):
    result = model.generate("hi", json_schema=SCHEMA, temperature=1.5, top_k=40, top_p=0.9, seed=seed)
    assert result.finish_reason == "stop"
    assert fits_schema(json.loads(result.text))
    pattern = r'(ab/"){3}\d{2}-[é\n]'
    assert re.fullmatch(pattern, model.generate("hi", regex=pattern, temperature=1, seed=seed).text)


def test_a_constraint_and_speculation_work_together(model):
    options = {"regex": "((abc|abd)-0123456789){12}", "temperature": 1, "seed": 0}
    plain, steps = model.generate("hi", speculate=False, **options), spy_on_steps(model)
    assert model.generate("hi", **options).token_ids == plain.token_ids
    assert any(step.rows > 1 for step in steps)
    assert len(steps) < 0.7 * len(plain.token_ids)


def test_thinking_comes_before_a_constrained_answer(model):
    script(model, ["<think>hm</think>\n\n42"])
    result = model.generate("hi", regex="[0-9]+", think=True)
    assert (result.reasoning, result.content) == ("hm", "42")


@pytest.mark.parametrize("choice", ["required", "hotel"])
def test_a_tool_call_can_be_forced(model, choice):
    result = model.generate("hi", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, temperature=1, seed=0)
    [call] = result.tool_calls
    assert call.name == "hotel" or choice == "required"
    assert fits_schema(call.arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "(a"},
        {"json_schema": {"type": "nonsense"}},
        {"json_schema": {"$ref": "other.json"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {}, "regex": "a"},
        {"tools": TOOLS, "tool_choice": "absent"},
        {"tools": [3]},
    ],
)
def test_a_constraint_that_cannot_be_honoured_is_refused(model, options):
    with pytest.raises(InputError):
        model.stream("hi", **options)


def test_only_a_strict_tool_needs_an_enforceable_schema(model):
    function = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    assert model.generate("hi", tools=[function], tool_choice="tag", max_new_tokens=20).text.startswith("<tool_call>")
    with pytest.raises(InputError, match="uniqueItems"):
        model.generate("hi", tools=[function | {"strict": True}], tool_choice="tag")


def test_thinking_that_cannot_be_turned_off_is_refused(model):
    with pytest.raises(InputError, match="always thinks"):
        model.generate("hi<think>\n", raw=True, think=False)


def test_the_flags(tiny, tmp_path, capsys):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    assert main([str(tiny), "--prompt", "hi", "--json-schema", str(tmp_path / "schema.json")]) == 0
    assert fits_schema(json.loads(capsys.readouterr().out))
    assert main([str(tiny), "--prompt", "hi", "--regex", "yes|no"]) == 0
    assert capsys.readouterr().out in ("yes\n", "no\n")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"regex": "<tool_call>yes</tool_call>"}, "<tool_call>yes</tool_call>"),
        ({"regex": r"a<\|im_end\|>b"}, "a<|im_end|>b"),
        ({"json_schema": {"enum": ["<think>"]}}, '"<think>"'),
    ],
)
def test_text_that_is_also_an_added_token(model, options, text):
    assert model.generate("hi", **options).text == text


@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "string", "pattern": r"^(?!\.$)\d*$"},
        {"$ref": "absent.json"},
        {"type": "str"},
        chain_of_references(300),
    ],
    ids=["look-ahead", "reference", "type", "deep"],
)
def test_a_tool_that_is_not_strict_is_served_whatever_its_schema(tiny, monkeypatch, awkward):
    model = model_with(monkeypatch, tiny, chat_template="{{ tools | length }}")
    parameters = {"properties": {"n": awkward}, "required": ["n"], "$defs": awkward.get("$defs", {})}
    function = {"name": "f", "parameters": parameters}
    script(model, ["Well.\n", CALL.replace('</tool_call>"', 'Paris", "days": 2'), "\n", CALL])
    result = model.generate("hi", tools=[function, *TOOLS], parallel_tool_calls=False)
    assert (result.content, result.tool_calls) == ("Well.", [ToolCall("weather", {"city": "Paris", "days": 2})])
    assert (
        '{"name": "f", "arguments": {"n": '
        in model.generate("hi", tools=[function], tool_choice="f", max_new_tokens=40).text
    )
    with pytest.raises(InputError):
        model.generate("hi", tools=[function | {"strict": True}], parallel_tool_calls=False)


def test_a_tool_with_no_parameters_takes_none(model):
    result = model.generate("hi", tools=[{"name": "now", "parameters": None}], tool_choice="now")
    assert result.tool_calls == [ToolCall("now", {})]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"json_schema": {"type": "string", "format": "zip"}}, "format zip cannot be enforced"),
        ({"json_schema": {"$ref": "#/$defs/a"}}, "names nothing"),
        ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 1}}, "no answer can fit it: minLength"),
        ({"regex": "(a"}, "not valid: unclosed group"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": r"(\w*\s?a?){1,200}" * 99}, "too complex to enforce"),
    ],
)
def test_a_refusal_is_in_the_users_terms(model, options, words):
    with pytest.raises(InputError, match=words) as caught:
        model.generate("hi", **options)
    assert not re.search(r"%json|start:|coerce|lark|lexer|\d\(\d", str(caught.value))
