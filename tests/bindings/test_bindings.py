"""Each packed binding against the Python runtime, on SmolLM2: `make test-bindings`."""

import json
import re

import projects
import pytest
from projects import PACKED, ROOT, run

from qwen_runtime import Model

SOURCES = {
    "csharp": ("Chat.cs", "Drive.cs"),
    "go": ("chat.go", "drive.go"),
    "java": ("Chat.java", "Drive.java"),
    "node": ("chat.js", "drive.js"),
}
QUESTION = [{"role": "user", "content": 'Is "café" French? Say yes or no. 北京 🙂'}]
CITY = {"type": "object", "properties": {"cityName": {"const": "北京"}, "days": {"const": 3}}}
TOOL = {"name": "weather", "parameters": CITY | {"required": ["cityName", "days"], "additionalProperties": False}}
REASONED = {"type": "object", "properties": {"reasons": {"const": 1}, "answer": {"const": 2}}}
REASONED |= {"required": ["answer", "reasons"], "additionalProperties": False}
ENDLESS = {"prompt": "Count.", "ignore_eos": True, "max_new_tokens": 8000}
REQUESTS = {
    "chat": {"messages": QUESTION, "max_new_tokens": 8, "temperature": 0, "logprobs": 2},
    "unicode": {"prompt": "é 北京 🙂 \0 <|im_end|>", "regex": "<think>ü</think>é北京🙂", "temperature": 0},
    "tool": {"prompt": "Weather?", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    "ordered": {"prompt": "Hi", "json_schema": REASONED},
    "unknown": {"prompt": "Hi", "größe": 1},
    "endless": ENDLESS,
    "silent": ENDLESS | {"logit_bias": {"0": 100}},  # a token without text: one wait for an event takes minutes
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SOURCES])
def language(request):
    return request.param


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    link = tmp_path_factory.mktemp("model") / "modèle 北京"
    link.symlink_to(PACKED)
    return link / "smollm2.onnx"


@pytest.fixture(scope="session")
def python(path):
    return Model(path, threads=1)


@pytest.fixture(scope="module")
def seen(language, path, tmp_path_factory):
    folder = tmp_path_factory.mktemp(language)
    command = getattr(projects, language)(ROOT / "tests/bindings" / SOURCES[language][1], folder)
    (folder / "requests.json").write_text(json.dumps(REQUESTS))
    # Languages differ in how they say that an event lacks a field.
    return json.loads(
        run(*command, path, folder / "requests.json"),
        object_hook=lambda fields: {name: value for name, value in fields.items() if value},
    )


def joined(events, kind):
    return "".join(event.get(kind, "") for event in events)


def test_the_example_chats(language, path, python, tmp_path):
    source = ROOT / "examples/bindings" / SOURCES[language][0]
    said = run(*getattr(projects, language)(source, tmp_path), path, QUESTION[0]["content"])
    assert said == python.generate(QUESTION, max_new_tokens=64).text != ""


def test_the_manual_shows_the_example(language):
    text = (ROOT / "examples/bindings" / SOURCES[language][0]).read_text()
    chat = re.sub(r"(?s)^package main.*?\n\)\n\n", "", text)  # Go's imports
    assert len(chat.splitlines()) <= 15
    assert chat in (ROOT / "docs/guides/bindings.md").read_text()


def test_it_runs_on_the_native_kernels_with_its_options(seen):
    assert (seen["info"]["kernels"], seen["info"]["threads"]) == ("native", 1)


def test_replies_alone_and_together_are_pythons(seen, python):
    expected = python.generate(QUESTION, max_new_tokens=8, temperature=0, logprobs=2)
    assert len(seen["together"]) == 6
    for *pieces, last in [seen["chat"], *seen["together"]]:
        assert len(pieces) > 1 and joined(pieces, "content") == expected.text
        assert (last["token_ids"], last["finish_reason"]) == (expected.token_ids, expected.finish_reason)
        assert last["prompt_tokens"] == expected.prompt_tokens
        for token, logprob, best in zip(last["token_ids"], last["logprobs"], last["top_logprobs"], strict=True):
            assert len(best) == 2 and best[str(token)] == pytest.approx(logprob)
    assert any(events[-1].get("cached_tokens") for events in seen["together"])


def test_text_of_any_script_goes_in_and_comes_out(seen, python):
    assert seen["tokenize"]["token_ids"] == python.tokenize(REQUESTS["unicode"]["prompt"])
    assert (joined(seen["unicode"], "reasoning"), joined(seen["unicode"], "content")) == ("ü", "é北京🙂")


def test_a_tool_call(seen):
    assert seen["tool"][0] == {"tool_call": {"name": "weather", "arguments": {"cityName": "北京", "days": 3}}}


def test_a_schema_keeps_its_order_or_is_refused(language, seen):
    if language not in ("go", "java"):
        pytest.skip("its objects keep their order")
    assert "in their order" in seen["unordered"]
    assert joined(seen["ordered"], "content") == '{"reasons": 1, "answer": 2}'


def test_errors_keep_their_words(seen):
    assert seen["unknown"] == [{"error": "unknown option größe"}]
    assert "modèle 北京/smollm2.onnxé" in seen["missing"]


def test_cancelling(seen):
    assert [event.get("finish_reason") for event in seen["cancelled"]] == [None, "cancelled"]
    assert [event["finish_reason"] for event in seen["cancelled_waiting"]] == ["cancelled"]


def test_closing_with_replies_open(seen):
    assert "content" in seen["closed"][0]
    for name in ("closed", "closed_waiting", "after_close"):
        assert "closed" in seen[name][-1]["error"]
