"""/v1/responses through the openai client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from qwen_runtime.server.responses import store
from qwen_runtime.text.prompts import PromptEncoder
from schemas import CALL, SCHEMA, fits_schema
from servers import in_process, scripted

TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
REPLY = f"<think>\nhm\n</think>\n\nOk 中\n{CALL}"


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny) as running:
        yield running


@pytest.fixture
def conversations(monkeypatch):
    seen, prepare = [], PromptEncoder.prepare
    monkeypatch.setattr(PromptEncoder, "prepare", lambda *given: (seen.append(given[1]), prepare(*given))[1])
    return seen


def test_text_is_the_models(server, model):
    answer = server.client.responses.create(model="m", instructions="Be brief.", input="hi", max_output_tokens=9)
    expected = model.generate("hi", system="Be brief.", max_new_tokens=9)
    assert (answer.output_text, answer.usage.input_tokens) == (expected.content, expected.prompt_tokens)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_events_fit_the_reference_and_add_up_to_the_whole(tiny, monkeypatch):
    body = {"model": "m", "input": "hi", "tools": TOOLS}
    with scripted(monkeypatch, tiny, REPLY) as server:
        whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
        lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
        with server.client.responses.stream(**body) as stream:
            assert stream.get_final_response().output_text == "Ok 中"
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    for response in (whole, events[-1].response):
        thought, message, call = response.output
        assert (thought.content[0].text, message.content[0].text, call.name) == ("hm", "Ok 中", "weather")
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(event.delta for event in deltas if event.output_index == index) for index in range(3)]
    assert texts == ["hm", "Ok 中", call.arguments]


def test_a_stored_conversation_equals_one_that_is_sent_whole(tiny, monkeypatch, conversations):
    with scripted(monkeypatch, tiny, REPLY) as server:
        create = server.client.responses.create
        first = create(model="m", input="hi", tools=TOOLS, instructions="only this once")
        result = [{"type": "function_call_output", "call_id": first.output[2].call_id, "output": "sunny"}]
        create(model="m", input=result, previous_response_id=first.id)
        for past in (first.output, [{"type": "item_reference", "id": item.id} for item in first.output]):
            create(model="m", input=[{"role": "user", "content": "hi"}, *past, *result])
        assert server.client.responses.retrieve(first.id) == first
    assert conversations[1] == conversations[2] == conversations[3]
    _, turn, returned = conversations[1]
    assert (turn["reasoning_content"], turn["content"], len(turn["tool_calls"])) == ("hm", "Ok 中", 1)
    assert (returned["role"], returned["content"]) == ("tool", "sunny")


def test_the_store_is_bounded(server, monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    responses, ask = server.client.responses, {"model": "m", "input": "a" * 900, "max_output_tokens": 1}
    oldest, *_, deleted, newest = (responses.create(**ask).id for _ in range(5))
    responses.delete(deleted)
    for gone in (oldest, deleted, responses.create(**ask, store=False).id):
        with pytest.raises(openai.NotFoundError, match="not stored"):
            responses.create(**ask, previous_response_id=gone)
    assert responses.create(**ask, previous_response_id=newest).usage.input_tokens > 1800


def test_truncation_drops_the_oldest_turns(server, conversations):
    turns = [{"role": role, "content": letter * 400} for letter in "abc" for role in ("user", "assistant")]
    ask = {"instructions": "Be brief.", "input": [*turns, {"role": "user", "content": "d"}], "max_output_tokens": 2}
    with pytest.raises(openai.BadRequestError, match="context length"):
        server.client.responses.create(**ask)
    assert server.client.responses.create(**ask, truncation="auto").truncation == "auto"
    assert "".join(message["content"][0] for message in conversations[-1]) == "Bbbccd"


def test_structured_output_and_a_forced_call(server):
    form = {"type": "json_schema", "name": "trip", "schema": SCHEMA}
    assert fits_schema(json.loads(server.client.responses.create(input="hi", text={"format": form}).output_text))
    choice = {"type": "function", "name": "weather"}
    [call] = server.client.responses.create(input="hi", tools=TOOLS, tool_choice=choice).output
    assert fits_schema(json.loads(call.arguments))


def test_effort_is_a_budget_in_both_of_openais_apis(tiny, monkeypatch):
    with scripted(monkeypatch, tiny, "<think>" + "a" * 900) as server:
        answer = server.client.responses.create(input="hi", reasoning={"effort": "minimal"})
        assert answer.output[0].content[0].text == "a" * 64
        messages = [{"role": "user", "content": "hi"}]
        chat = server.client.chat.completions.create(
            model="m", messages=messages, reasoning_effort="low", max_tokens=50
        )
    assert chat.choices[0].message.reasoning_content == "a" * 10
    assert chat.choices[0].message.content


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "mcp_call"}]}, "mcp_call"),
        ({"input": [{"content": "no role"}]}, "role"),
        ({"input": [{"type": "function_call"}]}, "name"),
        ({"input": []}, "empty"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, extra, words):
    answer = server.http.post("/v1/responses", json={"input": "hi"} | extra)
    assert answer.status_code == 400
    assert words in answer.json()["error"]["message"]
