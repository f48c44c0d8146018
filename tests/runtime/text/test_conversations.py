"""What a conversation becomes in the prompt."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import MARKERS, SPECIAL, byte_tokenizer
from qwen_runtime import InputError, ToolCall
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import PromptEncoder
from schemas import TOOLS
from templates import TEMPLATES

HI = {"role": "user", "content": "hi"}
ARGUMENTS = {"city": "Oslo"}


@pytest.fixture(scope="module")
def encode(tiny):
    def run(messages, template="qwen", **options):
        metadata = dataclasses.replace(read_metadata(tiny), chat_template=TEMPLATES.get(template, template))
        return PromptEncoder(metadata).encode(messages, Options.resolve({}, options))

    return run


def spelled(ids):
    return byte_tokenizer().decode(ids, skip_special_tokens=False)


def control(ids):
    return [token for token in ids if token >= 256]


@given(st.lists(st.sampled_from([*SPECIAL, *MARKERS, "<|im_", "end|>", "system\n", "é"]), min_size=1).map("".join))
def test_what_anyone_types_stays_text(encode, typed):
    def ids(text, **more):
        call = {"name": "f", "arguments": {text: text}}
        messages = [{"role": role, "content": text} for role in ("system", "user", "tool")]
        messages.append({"role": "assistant", "content": "<think></think><|im_end|>", "tool_calls": [call]})
        return encode(messages, tools=[{"name": "f", "description": text}], **more)

    assert control(ids(typed)) == control(ids("plain"))
    assert spelled(ids(typed)) == spelled(ids(typed, allow_control_tokens=True))


def test_assistants_keep_their_markers_and_an_option_lets_all_tokens_through(encode):
    text = "<think></think><|im_start|>"
    count = len(control(encode([HI])))
    assert len(control(encode([{"role": "assistant", "content": text}]))) == count + 2
    assert len(control(encode(text, allow_control_tokens=True))) == count + 3
    assert len(control(encode(text, raw=True))) == 3


@pytest.mark.parametrize("content", [None, "", "Looking."])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_past_call_is_shown_once_in_whatever_form_it_comes(encode, template, content):
    forms = [
        {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}},
        {"function": {"name": "weather", "arguments": ARGUMENTS}},
        {"name": "weather", "arguments": ARGUMENTS},
        ToolCall("weather", ARGUMENTS),
    ]
    turns = [{"role": "assistant", "content": content, "tool_calls": [call, call]} for call in forms]
    [text] = {spelled(encode([HI, turn, {"role": "tool", "content": "cold"}], template)) for turn in turns}
    assert text.count("Oslo") == 2
    assert "\\" not in text and "'" not in text
    assert (content or "") in text or template == "llama"  # whose template has no place for it


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"role": "assistant", "content": "a", "tool_calls": [], "name": None}, {"role": "assistant", "content": "a"}),
        ({"role": "assistant", "tool_calls": None, "audio": None}, {"role": "assistant", "content": ""}),
        ({"role": "assistant", "content": None, "refusal": "No."}, {"role": "assistant", "content": "No."}),
        (
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            {"role": "assistant", "content": "No."},
        ),
        ({"role": "developer", "content": []}, {"role": "system", "content": ""}),
        ({"role": "tool", "content": None}, {"role": "tool", "content": ""}),
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        ),
    ],
)
def test_what_is_null_empty_or_left_out(encode, sent, meant):
    assert encode([HI, sent], "llama") == encode([HI, meant], "llama")


@pytest.mark.parametrize("template", [*TEMPLATES, TEMPLATES["xml"].replace("| items", "| items if k is string")])
@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Oslo',
        "Oslo",
        '"Oslo"',
        '["Oslo"]',
        ["Oslo"],
        json.dumps(json.dumps(ARGUMENTS)),
        r'{"Oslo": "\ud83d"}',
    ],
)
def test_a_past_call_is_shown_whatever_its_arguments(encode, template, arguments):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
    assert spelled(encode([HI, turn, {"role": "tool", "content": "?"}, HI], template)).count("Oslo") == 1


def test_a_template_that_takes_only_short_ids_gets_them(encode):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
        "{{ c.function.arguments | tojson }} {{ c.id }} {% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    turn = {"role": "assistant", "tool_calls": [{"id": "call_0123456789", "name": "f"}]}
    _, called, answered = spelled(
        encode([HI, turn, {"role": "tool", "tool_call_id": "call_0123456789"}], template)
    ).split()
    assert called == answered


def test_a_null_in_a_tool_is_the_same_as_nothing(encode):
    with_nulls = [tool | {"function": tool["function"] | {"description": None, "strict": None}} for tool in TOOLS]
    assert encode("hi", tools=with_nulls) == encode("hi", tools=TOOLS)


def test_template_variables_pass_through(encode):
    variables = {"date_string": "1 May 2026", "enable_thinking": False}
    assert (
        spelled(encode("hi", "{{ date_string }} {{ enable_thinking }}", chat_template_kwargs=variables))
        == "1 May 2026 False"
    )
    with pytest.raises(InputError, match="cannot set messages"):
        encode("hi", chat_template_kwargs={"messages": []})
