"""Constrained output, and replies parsed into fields."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen_runtime import InputError, ToolCall
from qwen_runtime.cli.generate import main
from qwen_runtime.text.reply import ReplyParser
from schemas import CALL, SCHEMA, TOOLS, fits_schema
from scripted import script, spy_on_steps

PARSED = ToolCall("weather", {"city": "</tool_call>"})


def fields(pieces, **state):
    deltas = list(ReplyParser(**state).parse(pieces))
    calls = [delta.tool_call for delta in deltas if delta.tool_call]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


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
    ("text", "state", "expected"),
    [
        ("  a < b <think> \n", {}, ("", "  a < b <think> \n", [])),
        ("<think>\nhm\n</think>\n\nYes.", {}, ("hm", "Yes.", [])),
        ("hm\n</think>\n\nYes.", {"inside_think": True}, ("hm", "Yes.", [])),
        ("<think>\ncut o", {}, ("cut o", "", [])),
        (f"<think>{CALL}</think>Looking.\n{CALL}\n{CALL}", {"tools": True}, (CALL, "Looking.", [PARSED] * 2)),
        (CALL, {}, ("", CALL, [])),
        ("<tool_call>\n{oops}\n</tool_call>", {"tools": True}, ("", "<tool_call>\n{oops}\n</tool_call>", [])),
        ('So <tool_call>{"name": "cut', {"tools": True}, ("", 'So <tool_call>{"name": "cut', [])),
    ],
)
def test_replies_are_parsed_whole_and_by_the_character(text, state, expected):
    assert fields([text], **state) == fields(text, **state) == expected


@given(
    st.lists(st.sampled_from(["<think>", "</think>", CALL, "<tool_call>", "</tool_call>", "\n", " ", "<", "x"])),
    st.data(),
)
def test_the_fields_do_not_depend_on_the_cuts(parts, data):
    text = "".join(parts)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert fields([text[a:b] for a, b in itertools.pairwise(cuts)], tools=True) == fields([text], tools=True)


def test_fields_in_python(model):
    script(model, [f"<think>\nhm\n</think>\n\nLooking.\n{CALL}"])
    result, deltas = model.generate("hi", tools=TOOLS), list(model.stream_fields("hi", tools=TOOLS))
    assert (result.reasoning, result.content, result.tool_calls) == ("hm", "Looking.", [PARSED])
    assert ([delta.reasoning for delta in deltas[:2]], deltas[-1].tool_call) == (["h", "m"], PARSED)
