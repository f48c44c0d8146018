"""Replies to fields, in each style of call."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_runtime import ToolCall
from qwen_runtime.text.calls import BareJsonCalls, JsonCalls, XmlCalls
from qwen_runtime.text.parser import MARKERS, ReplyParser
from qwen_runtime.text.reply import deltas_of
from schemas import CALL

TYPES = {"s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "o": {"anyOf": [{"type": "array"}, {"type": "null"}]}}
FUNCTIONS = {"weather": {}, "f": {"properties": TYPES | {"b": {"type": "boolean"}}, "$defs": {"n": {"type": "number"}}}}
PARSED, F = ToolCall("weather", {"city": "</tool_call>"}), ToolCall("f", {"n": 1})
BARE = '{"name": "f", "parameters": {"n": 1}}'
JSON, LLAMA, XML = JsonCalls(), BareJsonCalls(), XmlCalls()


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def fields(pieces, style=JSON, functions=FUNCTIONS, start="opening"):
    parser = ReplyParser(style, functions, start)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", last=True)
    assert "".join(part.text for part in parts) == "".join(pieces)
    assert not any(
        part.text.replace("<think>", "").replace("</think>", "").strip() for part in parts if part.field == "layout"
    )
    deltas = list(deltas_of(parts))
    calls = [delta.tool_call for delta in deltas if delta.tool_call]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


@pytest.mark.parametrize(
    ("text", "state", "expected"),
    [
        ("<think>\nhm\n</think>\n\nYes.", {}, ("hm", "Yes.", [])),
        ("hm\n</think>\n\nYes.", {"start": "thinking"}, ("hm", "Yes.", [])),
        ("<think>\ncut o", {}, ("cut o", "", [])),
        (f"<think>{CALL}</think>Looking.\n{CALL}\n{CALL}", {}, (CALL, "Looking.", [PARSED] * 2)),
        (f"<think>\nhm\n{CALL}\n{CALL}\n", {}, ("hm", "", [PARSED] * 2)),
        (f"<think>Maybe {CALL} or not", {}, (f"Maybe {CALL} or not", "", [])),
        (f"Use <tool_call> like so: {CALL}", {}, ("", "Use <tool_call> like so:", [PARSED])),
        (tagged(BARE), {}, ("", "", [F])),
        (tagged('{"name": "f", "arguments": "{\\"n\\": 1}"}'), {}, ("", "", [F])),
        (tagged('{"name": "f", "arguments": null}'), {}, ("", "", [ToolCall("f", {})])),
        (f" {BARE}; {BARE}", {"style": LLAMA}, ("", "", [F, F])),
        (f"Ok.\n\n{xml(n=1)}\n{xml()}", {"style": XML}, ("", "Ok.", [F, ToolCall("f", {})])),
        (
            xml(s=" 12\n</parameter> x\n", n=1.5, o='["a"]', b=True),
            {"style": XML},
            ("", "", [ToolCall("f", {"s": " 12\n</parameter> x\n", "n": 1.5, "o": ["a"], "b": True})]),
        ),
        (xml(s="12", o=None), {"style": XML}, ("", "", [ToolCall("f", {"s": "12", "o": None})])),
    ],
)
def test_replies_are_parsed_whole_and_by_the_character(text, state, expected):
    assert fields([text], **state) == fields(text, **state) == expected


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("  a < b <think> \n", {}),
        (CALL, {"functions": {}}),
        (tagged("{oops}"), {}),
        (tagged('{"name": "f", "args": {"n": 1}}'), {}),
        (tagged('{"name": "f", "arguments": {"n": NaN}}'), {}),
        (tagged('{"name": "f", "arguments": [1]}'), {}),
        ('So <tool_call>{"name": "cut', {}),
        ('{"name": "Ada"}', {"style": LLAMA}),
        (f"Like {BARE}", {"style": LLAMA}),
        (tagged("<function=f>\nstray\n</function>"), {"style": XML}),
    ],
)
def test_what_is_not_a_call_stays_in_the_content(text, state):
    assert fields([text], **state) == fields(text, **state) == ("", text, [])


@settings(max_examples=1500)
@given(
    st.lists(
        st.sampled_from([*MARKERS, CALL, BARE, xml(n=1), tagged('{"name": "</think>"}'), *'\n <x{}"', "<function="])
    ),
    st.sampled_from([JSON, LLAMA, XML]),
    st.sampled_from(["opening", "thinking", "reasoning", "content"]),
    st.data(),
)
def test_the_fields_do_not_depend_on_the_cuts_and_no_character_is_lost(parts, style, start, data):
    text, state = "".join(parts), {"style": style, "start": start}
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert (
        fields([text[a:b] for a, b in itertools.pairwise(cuts)], **state)
        == fields([text], **state)
        == fields(text, **state)
    )
