"""What chat completions, responses and messages must all get right, over plain HTTP."""

import json
import threading

import pytest

from checkpoints import TEMPLATE
from qwen_runtime.engine.scheduler import Scheduler
from qwen_runtime.runners.native import library
from qwen_runtime.text.prompts import PromptEncoder
from schemas import CALL
from servers import in_process, scripted

APIS = CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
RAISING = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('unknown') if effort not in ('low', 'medium', 'xhigh') else effort }} "
)
FALLING_BACK = "{{ reasoning_effort if reasoning_effort in ('low', 'medium') else 'xhigh' }} "


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny) as running:
        yield running


def ask(server, api, text="hi", limit=3, effort=None, **more):
    messages = [{"role": "user", "content": text}]
    body = (
        {"input": messages, "max_output_tokens": limit}
        if api == RESPONSES
        else {"messages": messages, "max_tokens": limit}
    )
    if effort:
        body |= {
            CHAT: {"reasoning_effort": effort},
            RESPONSES: {"reasoning": {"effort": effort}},
            MESSAGES: {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},
        }[api]
    return server.http.post(api, content=json.dumps(body | more))


def test_these_tests_run_on_native_kernels_where_they_are_built(model):
    assert model.info.kernels == ("stock" if library.why_unusable() else "native")


def test_a_message_is_the_models(server, model):
    answer, expected = ask(server, MESSAGES, limit=9).json(), model.generate("hi", think=False, max_new_tokens=9)
    assert (answer["content"], answer["stop_reason"]) == ([{"type": "text", "text": expected.content}], "max_tokens")
    count = server.http.post(f"{MESSAGES}/count_tokens", json={"messages": [{"role": "user", "content": "hi"}]})
    read = answer["usage"]["input_tokens"] + answer["usage"]["cache_read_input_tokens"]
    assert count.json()["input_tokens"] == read == expected.prompt_tokens


def test_a_message_streams_as_blocks(tiny, monkeypatch):
    more = {"tools": [{"name": "weather", "input_schema": {}}], "thinking": {"type": "enabled", "budget_tokens": 99}}
    with scripted(monkeypatch, tiny, f"<think>hm</think>Ok{CALL}") as server:
        lines = ask(server, MESSAGES, limit=200, stream=True, **more).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    deltas = [event["delta"] for event in events if "delta" in event]
    joined = ["".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "text", "partial_json")]
    assert joined == ["hm", "Ok", '{"city": "</tool_call>"}']
    assert (events[0]["type"], deltas[-1]["stop_reason"], events[-1]["type"]) == (
        "message_start",
        "tool_use",
        "message_stop",
    )


@pytest.mark.parametrize(
    ("api", "ending", "error"),
    [
        (CHAT, '"length"', "maximum context length is 2048 tokens. However, your messages resulted in 3019 tokens"),
        (RESPONSES, '"max_output_tokens"}', '"code":"context_length_exceeded"'),
        (MESSAGES, '"model_context_window_exceeded"', "tokens > 2047 maximum"),
    ],
)
def test_a_limit_past_the_room_is_clamped_and_a_prompt_past_it_is_refused(server, api, ending, error):
    answer = ask(server, api, "x" * 2020, limit=32000, ignore_eos=True)
    assert (answer.status_code, ending in answer.text) == (200, True)
    answer = ask(server, api, "x" * 3000, stream=True)
    assert (answer.status_code, error in answer.text) == (400, True)


@pytest.mark.parametrize("api", APIS)
def test_an_unknown_field_changes_nothing_and_is_logged_once(server, caplog, api):
    name = f"new\n{api}"
    answers = [
        ask(server, api, **more).json() for more in ({}, {name: 1, "cache_prompt": True}, {name: 2, "nil": None})
    ]
    assert (
        len({str(each.get("choices") or each.get("content") or each["output"][0]["content"]) for each in answers}) == 1
    )
    assert [line for line in caplog.messages if "ignoring" in line] == [f"ignoring the unknown field {name!r}"]


def test_other_servers_names_are_honoured(server, model):
    answer = ask(server, CHAT, limit=30, repeat_penalty=9.0, enable_thinking=False).json()
    expected = model.generate("hi", max_new_tokens=30, repetition_penalty=9, think=False)
    assert answer["choices"][0]["message"]["content"] == expected.content
    assert answer["usage"]["prompt_tokens"] == expected.prompt_tokens


@pytest.mark.parametrize(
    ("api", "beat"), [(CHAT, '"delta": {}'), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")]
)
def test_a_stream_that_waits_sends_events_that_change_nothing(server, monkeypatch, api, beat):
    heard, schedule = threading.Event(), Scheduler.schedule
    monkeypatch.setattr("qwen_runtime.server.exchange.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(Scheduler, "schedule", lambda scheduler: (heard.wait(30), schedule(scheduler)))
    hi = [{"role": "user", "content": "hi"}]
    body = {"input": hi, "max_output_tokens": 2} if api == RESPONSES else {"messages": hi, "max_tokens": 2}
    lines = []
    with server.http.stream("POST", api, json=body | {"stream": True}) as answer:
        for line in filter(None, answer.iter_lines()):
            lines.append(line)
            if sum(beat in line for line in lines) == 3:
                heard.set()
    assert heard.is_set()
    assert any(end in lines[-1] for end in ("[DONE]", "response.incomplete", "message_stop"))


@pytest.mark.parametrize("name", ["none", "auto", "required"])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_that_is_named_like_a_mode_can_be_forced(server, api, name):
    tool = {
        CHAT: {"type": "function", "function": {"name": name}},
        RESPONSES: {"type": "function", "name": name},
        MESSAGES: {"name": name, "input_schema": {}},
    }[api]
    choice = {"type": "tool", "name": name} if api == MESSAGES else tool
    other = json.loads(json.dumps(tool).replace(name, "other"))
    answer = ask(server, api, limit=99, tools=[other, tool], tool_choice=choice).json()
    calls = answer["choices"][0]["message"]["tool_calls"] if api == CHAT else answer.get("output") or answer["content"]
    assert [call.get("function", call)["name"] for call in calls] == [name]


@pytest.mark.parametrize(
    ("api", "more", "share"),
    [
        (CHAT, {"limit": None}, 0.8),
        (RESPONSES, {"limit": None}, 0.8),
        (RESPONSES, {"limit": 4000}, 0.8),
        (MESSAGES, {"limit": 4000}, 0.8),
        (MESSAGES, {"limit": 4000, "thinking": {"type": "enabled", "budget_tokens": 1024}}, 0.9),
    ],
    ids=["chat", "responses", "high limit", "messages", "high budget"],
)
def test_effort_is_a_share_of_the_room_that_the_prompt_leaves(tiny, model, monkeypatch, api, more, share):
    with scripted(monkeypatch, tiny, "<think>" + "~" * 900, context=512) as server:
        answer = ask(server, api, "x" * 120, effort="high", **more)
    thought = int(share * (512 - len(model.tokenize("x" * 120))))
    assert f'"{"~" * thought}"' in answer.text
    assert answer.text.count("~") > thought


@pytest.mark.parametrize("template", [RAISING, FALLING_BACK], ids=["raising", "falling back"])
def test_a_template_gets_the_nearest_effort_that_it_takes(tiny, tmp_path, monkeypatch, template):
    (tmp_path / "own.jinja").write_text(template + TEMPLATE)
    texts, tokenize = [], PromptEncoder.tokenize_escaped
    monkeypatch.setattr(PromptEncoder, "tokenize_escaped", lambda *given: texts.append(given[1]) or tokenize(*given))
    nearest = {None: "xhigh", "minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    with in_process(tiny, chat_template=tmp_path / "own.jinja") as server:
        for api in APIS:
            for effort, word in nearest.items():
                assert (ask(server, api, effort=effort).status_code, texts[-1].split()[0]) == (200, word)
        ask(server, CHAT, effort="low", chat_template_kwargs={"reasoning_effort": "medium"})
    assert texts[-1].startswith("medium")


@pytest.mark.parametrize("api", APIS)
def test_whole_floats_are_integers_and_absurd_numbers_are_refused(server, api):
    usage = ask(server, api, limit=3.0, seed=1.0, top_k=5.0, min_tokens=3.0, stop_token_ids=[7.0]).json()["usage"]
    assert usage["completion_tokens" if api == CHAT else "output_tokens"] == 3
    for absurd in (
        {"limit": 3.5},
        {"limit": 10**400, "effort": "high", "min_tokens": 10**400},
        {"limit": float("inf")},
        {"repetition_penalty": 1e-40},
        {"logit_bias": {"1": 10**400}},
        {"temperature": float("nan")},
        {"top_p": float("nan")},
        {"min_p": 10**400},
        {"seed": float("nan")},
    ):
        assert ask(server, api, **absurd).status_code == 400, absurd
