"""Replies through the whole model: markers, stop strings, styles of call, and where a turn ends."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from checkpoints import END_OF_TEXT, MARKERS, TURN_END, byte_tokenizer
from qwen_runtime import ToolCall
from schemas import SCHEMA, TOOLS, fits_schema
from scripted import script
from templates import TEMPLATES, model_with

PARIS = ToolCall("weather", {"city": "Paris", "days": 2})
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(PARIS.arguments)}}}\n</tool_call>'


def holding_markers(way):
    saved = json.loads(byte_tokenizer().to_str())
    markers = [token for token in saved["added_tokens"] if token["content"] in MARKERS]
    for token in markers:
        token["special"] = way == "special"
    if way == "spelled out":
        saved["added_tokens"] = saved["added_tokens"][: -len(markers)]
    return {"tokenizer": json.dumps(saved), "sampled_ids": 256 + len(saved["added_tokens"])}


@pytest.mark.parametrize("constraint", [{}, {"parallel_tool_calls": False}])
@pytest.mark.parametrize("way", ["added", "special", "spelled out"])
def test_the_reply_is_the_same_however_the_tokenizer_holds_the_markers(tiny, monkeypatch, way, constraint):
    model, text = model_with(monkeypatch, tiny, **holding_markers(way)), f"<think>\nhm\n</think>\n\nLooking.\n{CALL}"
    script(model, [text])
    options = {"tools": TOOLS, "think": True, **constraint}
    result, deltas = model.generate("hi", **options), list(model.stream_fields("hi", **options))
    assert (result.text, result.reasoning, result.content, result.tool_calls) == (text, "hm", "Looking.", [PARIS])
    assert ([delta.reasoning for delta in deltas[:2]], deltas[-1].tool_call) == (["h", "m"], PARIS)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": "\n\n"}, "<think>a\n\nb</think>\n\nc"),
        ({"stop": ["a", "dx"]}, "<think>a\n\nb</think>\n\nc\n\nd"),
        ({"stop": "</think>"}, "<think>a\n\nb"),
        ({"stop": "\n\n", "raw": True}, "<think>a"),
    ],
)
def test_in_a_chat_stop_strings_apply_to_the_answer(model, options, text):
    script(model, ["<think>a\n\nb</think>\n\nc\n\nd"])
    assert model.generate("hi", **options).text == "".join(model.stream("hi", **options)) == text


@pytest.mark.parametrize("text", [CALL.replace("arguments", "parameters"), f"<think>\nhm\n{CALL}"])
def test_a_call_under_another_key_or_in_an_unclosed_think_block(model, text):
    script(model, [text])
    assert model.generate("hi", tools=TOOLS).tool_calls == [PARIS]


def test_a_continuation_keeps_its_leading_space(tiny, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({"▁Once": 0, "▁upon": 1}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    model = model_with(monkeypatch, tiny, tokenizer=tokenizer.to_str(), chat_template="", sampled_ids=2)
    script(model, [1])
    assert model.generate("Once", raw=True, max_new_tokens=1).text == " upon"


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("least", "text"), [(2, "ab"), (3, "ab"), (4, "ab"), (5, "abENDcd"), (11, "abENDcdENDe")])
def test_a_stop_string_counts_if_it_ends_after_min_tokens(model, least, text, raw):
    script(model, ["abENDcdENDe"])
    options = {"stop": "END", "min_tokens": least, "raw": raw}
    assert model.generate("hi", **options).text == "".join(model.stream("hi", **options)) == text


@pytest.mark.parametrize("name", ["none", "auto", "required"])
def test_a_tool_that_is_named_like_a_mode_can_be_forced(model, name):
    tools = [{"type": "function", "function": {"name": own}} for own in ("other", name)]
    assert model.generate("hi", tools=tools, tool_choice=tools[1]).tool_calls == [ToolCall(name, {})]
    script(model, ["No."])
    assert model.generate("hi", tools=tools, tool_choice="none").content == "No."


def test_a_stop_string_does_not_cut_a_call(model):
    script(model, [CALL])
    assert model.generate("hi", tools=TOOLS, stop="\n").tool_calls == [PARIS]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("style", "start"), [("xml", "<tool_call>\n<function=f>\n"), ("llama", '{"name": "f", "par')])
def test_a_forced_call_is_in_the_templates_style_and_fits_its_schema(tiny, monkeypatch, style, start, seed):
    model = model_with(monkeypatch, tiny, chat_template=TEMPLATES[style])
    more = {
        "code": {"type": "string", "pattern": "^[0-9]+$", "minLength": 2, "maxLength": 3},
        "on": {"type": "boolean"},
    }
    schema = SCHEMA | {"properties": SCHEMA["properties"] | more, "required": ["city", "days", "code", "on"]}
    tool = {"name": "f", "parameters": schema, "strict": True}
    result = model.generate("hi", tools=[tool], tool_choice="f", temperature=1, seed=seed)
    [call] = result.tool_calls
    assert result.text.startswith(start)
    assert re.fullmatch("[0-9]{2,3}", call.arguments.pop("code"))
    assert isinstance(call.arguments.pop("on"), bool)
    assert fits_schema(call.arguments)


@pytest.mark.parametrize("constraint", [{}, {"parallel_tool_calls": False}])
@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("llama", '{"name": "f", "parameters": {"s": "7", "n": 7}}'),
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_free_call_is_read_in_the_templates_style(tiny, monkeypatch, style, text, constraint):
    model = model_with(monkeypatch, tiny, chat_template=TEMPLATES[style])
    tools = [{"name": "f", "parameters": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}}]
    script(model, [text])
    assert model.generate("hi", tools=tools, **constraint).tool_calls == [ToolCall("f", {"s": "7", "n": 7})]
    script(model, ["No {call}."])
    assert model.generate("hi", tools=tools, **constraint).content == "No {call}."


def test_the_token_that_ends_the_templates_turns_stops_a_chat(tiny, monkeypatch):
    model = model_with(monkeypatch, tiny, stop_ids=[END_OF_TEXT])
    script(model, ["Yes.", TURN_END, "user", END_OF_TEXT])
    assert model.generate("hi").text == model.generate("hi", regex="Yes.(user)?").text == "Yes."
    assert model.generate("hi", raw=True).text == "Yes.user"
    assert model._loaded.metadata.turn_end_ids == [TURN_END]  # for other hosts


@pytest.mark.parametrize(("begun", "expected"), [("It is", ("", " so</think>x")), ("<think>It is", (" so", "x"))])
def test_a_final_message_is_continued(model, begun, expected):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": begun}]
    script(model, [" so</think>x"])
    result = model.generate(messages, continue_final_message=True)
    raw = model.generate(f"<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n{begun}", raw=True)
    assert (result.reasoning, result.content, result.prompt_tokens) == (*expected, raw.prompt_tokens)
