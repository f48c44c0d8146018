"""/v1/messages through the anthropic client."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from schemas import CALL, SCHEMA, fits_schema
from servers import KEY, in_process, scripted

HI = [{"role": "user", "content": "hi"}]
ASK = {"model": "m", "max_tokens": 200, "messages": HI}
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]


def client_of(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, auth_token=None, max_retries=0)


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny) as running:
        yield running


def test_text_counts_and_a_prefilled_answer(server, model):
    messages, system = client_of(server).messages, [{"type": "text", "text": "Be brief."}]
    answer = messages.create(**ASK | {"max_tokens": 9}, system=system)
    expected = model.generate(HI, system="Be brief.", think=False, max_new_tokens=9)
    assert (answer.content[0].text, answer.stop_reason) == (expected.content, "max_tokens")
    count = messages.count_tokens(model="m", messages=HI, system=system).input_tokens
    assert count == answer.usage.input_tokens + answer.usage.cache_read_input_tokens == expected.prompt_tokens
    with messages.stream(**ASK | {"max_tokens": 1}, system=system) as stream:
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens == count - usage.input_tokens > 0
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    expected = model.generate(begun, continue_final_message=True, max_new_tokens=5)
    assert messages.create(model="m", messages=begun, max_tokens=5).content[0].text == expected.content


def test_events_fit_the_reference_and_add_up_to_the_whole(tiny, monkeypatch):
    body = ASK | {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 99}}
    with scripted(monkeypatch, tiny, f"<think>\nhm\n</think>\n\nOk 中\n{CALL}") as server:
        whole = Message.model_validate(server.http.post("/v1/messages", json=body).json())
        for line in server.http.post("/v1/messages", json=body | {"stream": True}).text.splitlines():
            if line.startswith("data: "):
                TypeAdapter(RawMessageStreamEvent).validate_json(line[6:])
        with client_of(server).messages.stream(**body) as stream:
            streamed = stream.get_final_message()
        stopped = client_of(server).messages.create(**body, stop_sequences=["中"])
        hurried = client_of(server).messages.create(**body | {"thinking": {"type": "enabled", "budget_tokens": 2}})
    for answer in (whole, streamed):
        thought, text, call = answer.content
        assert (thought.thinking, text.text, call.input) == ("hm", "Ok 中", {"city": "</tool_call>"})
        assert (answer.stop_reason, answer.usage.output_tokens) == ("tool_use", whole.usage.output_tokens)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == ("stop_sequence", "中", "Ok ")
    assert hurried.content[0].thinking == "h"


def test_a_forced_call(server):
    [call] = (
        client_of(server).messages.create(**ASK, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    )
    assert fits_schema(call.input)


def test_errors_are_in_the_apis_shape(server):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client_of(server, "wrong").messages.create(**ASK)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="image"):
        client_of(server).messages.create(**ASK | {"messages": [{"role": "user", "content": [{"type": "image"}]}]})
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client_of(server).messages.batches.list()
    assert [card.display_name for card in client_of(server).models.list()] == ["out"]
