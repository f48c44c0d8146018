"""The official openai client against a real ort-serve process."""

import json
import signal
import subprocess

import httpx
import numpy as np
import openai
import pytest
from starlette.testclient import TestClient

from checkpoints import TOKENIZER_SIZE
from qwen_runtime.server.app import create_app
from qwen_runtime.server.settings import Settings
from schemas import CALL, SCHEMA, TOOLS, fits_schema
from scripted import script
from servers import serve, wait_until

HI = [{"role": "user", "content": "hi"}]
LONG = {"prompt": "hi", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, "--max-body-bytes", "100000", "--model-name", "tiny") as running:
        yield running


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": HI, "max_tokens": 20} | options)


def test_chat_whole_and_streamed_equals_the_python_api(server, model):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "presence_penalty": 0.5, "frequency_penalty": 1.0}
    expected, whole = model.generate(HI, max_new_tokens=20, **options), chat(server, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected.content,
        expected.finish_reason,
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.token_ids),
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]}]
    *chunks, last = chat(server, messages=parts, stream=True, stream_options={"include_usage": True}, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    again = model.generate(HI, max_new_tokens=20, **options)
    assert last.usage.prompt_tokens_details.cached_tokens == again.cached_tokens > 0


def test_top_p_zero_is_greedy(server, model):
    assert (
        chat(server, top_p=0, temperature=1).choices[0].message.content == model.generate(HI, max_new_tokens=20).content
    )


def test_completions_with_several_prompts_choices_and_a_stop(server, model):
    create = server.client.completions.create
    answer = create(model="tiny", prompt=["a", "b"], n=2, seed=1, temperature=1)
    expected = [
        model.generate(p, raw=True, max_new_tokens=16, temperature=1, seed=s).text for p in "ab" for s in (1, 2)
    ]
    assert [choice.text for choice in answer.choices] == expected
    chunks = list(create(model="tiny", prompt=[1, 2], stop=["cd"], stream=True, extra_body={"regex": "abcdef"}))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == ("ab", "stop")


def test_logprobs_are_the_models_own(server, model):
    answer = server.client.completions.create(model="tiny", prompt=[1, 2], max_tokens=3, logprobs=2).choices[0].logprobs
    logits = model.logits([1, 2, *model.generate([1, 2], max_new_tokens=2).token_ids])[1:, :TOKENIZER_SIZE]
    np.testing.assert_allclose(answer.token_logprobs, logits.max(-1) - np.log(np.exp(logits).sum(-1)), atol=1e-4)
    assert [len(top) for top in answer.top_logprobs] == [2, 2, 2]
    choice = chat(server, logprobs=True, top_logprobs=3, extra_body={"regex": "中é"}).choices[0]
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) == "中é".encode()
    top = [entry.logprob for entry in choice.logprobs.content[0].top_logprobs]
    assert (len(top), top) == (3, sorted(top, reverse=True))


def test_response_format_and_a_forced_tool(server):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA, "strict": True}}
    assert fits_schema(json.loads(chat(server, response_format=form, max_tokens=99).choices[0].message.content))
    assert chat(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    named = {"type": "function", "function": {"name": "hotel"}}
    choice = chat(server, tools=TOOLS, tool_choice=named, max_tokens=200).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "hotel")
    assert fits_schema(json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "booked"}
    assert chat(server, tools=TOOLS, messages=[*HI, choice.message, result]).usage.completion_tokens > 0


def test_thinking_and_tool_calls_stream_as_fields(tiny, monkeypatch):
    answer = f"<think>hm</think>Ok{CALL}{CALL}"
    monkeypatch.setattr(
        "qwen_runtime.engine.engine.Engine.preallocate",
        lambda engine: script(engine, [answer]),
    )
    with TestClient(create_app(Settings(tiny))) as http:
        text = http.post("/v1/chat/completions", json={"messages": HI, "tools": TOOLS, "stream": True}).text
    *events, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    choices = [json.loads(event)["choices"][0] for event in events]
    joined = ["".join(choice["delta"].get(key, "") for choice in choices) for key in ("reasoning_content", "content")]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert (joined, choices[-1]["finish_reason"], done) == (["hm", "Ok"], "tool_calls", "[DONE]")
    assert [(call["index"], call["function"]["name"]) for call in calls] == [(0, "weather"), (1, "weather")]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"logit_bias": {"five": 10}}, "logit_bias"),
        ({"audio": {"voice": "alloy"}}, "audio: this parameter is not supported"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temperature": 3}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"n": 100}, "limit is 72"),
        ({"guided_json": {}}, "guided_json"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 3000}], "stream": True}, "context length is 2048"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            "takes no images",
        ),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, extra, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        chat(server, extra_body=extra)
    assert caught.value.type == "invalid_request_error"


def test_other_errors_have_openais_shape(server):
    def status(response):
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        return response.status_code

    for body in (b"{", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"prompt": []}'):
        assert status(server.http.post("/v1/completions", content=body)) == 400
    assert status(server.http.post("/v1/completions", content=b" " * 100001)) == 413
    assert status(server.http.post("/v1/completions", content=iter([b" " * 60000] * 2))) == 413
    assert status(server.http.post("/v1/completions", json={"prompt": "a", "model": "other"})) == 404
    assert status(server.http.get("/v1/absent")) == 404
    assert status(httpx.get(f"{server.url}/v1/models")) == status(httpx.get(f"{server.url}/metrics")) == 401
    assert status(httpx.get(f"{server.url}/v1/models", headers={"Authorization": b"Bearer \xe9"})) == 401


def test_models_health_and_metrics(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
    before = server.metric("qwen_onnx_tokens_total", kind="generated")
    count = chat(server).usage.completion_tokens
    wait_until(lambda: server.metric("qwen_onnx_tokens_total", kind="generated") == before + count)


def test_a_full_queue_and_clients_that_leave(export_of):
    with serve(export_of("qwen3"), "--slots", "1", "--max-queue", "0", slowed=True) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            with pytest.raises(openai.RateLimitError):
                chat(server)
        wait_until(lambda: server.metric("qwen_onnx_requests_total", finish_reason="cancelled") == 1)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=LONG, timeout=0.5)
        wait_until(lambda: server.metric("qwen_onnx_requests_total", finish_reason="cancelled") == 2)
        assert chat(server, max_tokens=2).usage.completion_tokens == 2


def test_sigterm_drains(export_of):
    with serve(export_of("qwen3"), slowed=True) as server:
        stream = chat(server, max_tokens=50, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


def test_a_port_in_use_gets_one_line(server, commands, tiny):
    done = subprocess.run([commands / "ort-serve", tiny, "--port", server.url.rpartition(":")[2]], capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
