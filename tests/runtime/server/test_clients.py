"""What real clients send and do, beyond the plain requests of test_server.py."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.testclient import TestClient

from qwen_runtime.server.app import create_app
from qwen_runtime.server.settings import Settings
from schemas import CALL, TOOLS
from scripted import script
from servers import KEY, serve, wait_until

HI = [{"role": "user", "content": "hi"}]
LONG = {"messages": HI, "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny) as running:
        yield running


@pytest.mark.parametrize(
    "extra",
    [
        {"top_k": -1, "verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex"},
        {"stop": "", "tools": [], "tool_choice": "auto", "logit_bias": {}, "functions": None, "audio": None},
        {"chat_template_kwargs": {"date_string": "1 May 2026"}, "add_generation_prompt": True},
        {"stream_options": {"include_obfuscation": True}, "prediction": {"type": "content", "content": "x"}},
    ],
)
def test_hints_and_empty_fields_change_nothing(server, model, extra):
    answer = server.client.chat.completions.create(model="m", messages=HI, max_tokens=9, extra_body=extra)
    assert answer.choices[0].message.content == model.generate(HI, max_new_tokens=9).content


def test_allowed_tools_and_a_continued_message(server, model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    create = server.client.chat.completions.create
    answer = create(model="m", messages=HI, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert answer.choices[0].message.tool_calls[0].function.name == "hotel"
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    expected = model.generate(messages, max_new_tokens=5, continue_final_message=True).content
    assert create(model="m", messages=messages, max_tokens=5, extra_body=extra).choices[0].message.content == expected


def test_the_clients_stream_helper_takes_several_choices(server):
    """Sampled, so that some choices begin with part of a character, and have nothing to show as early as others."""
    sampling = {"n": 8, "temperature": 2, "seed": 0, "max_tokens": 4}
    with server.client.chat.completions.stream(model="m", messages=HI, **sampling) as stream:
        first = [event.chunk.choices[0] for event in stream if event.type == "chunk"][:8]
        assert len(stream.current_completion_snapshot.choices) == 8
    opened = [(choice.index, choice.delta.role, choice.delta.content) for choice in first]
    assert opened == [(index, "assistant", "") for index in range(8)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "reply", "shown"),
    [
        ("chat/completions", "<think>\nhm\n</think>\n\n中 yes END more", "中 yes "),
        ("chat/completions", f"Ok\n{CALL}\nthen", "Okthen"),
        ("completions", "<think>é</think> END more", "<think>é</think> "),
    ],
)
def test_logprobs_spell_what_is_shown(tiny, monkeypatch, route, reply, shown, stream):
    monkeypatch.setattr("qwen_runtime.engine.engine.Engine.preallocate", lambda engine: script(engine, [reply]))
    chat = "chat" in route
    body = {"messages": HI, "tools": TOOLS, "logprobs": True} if chat else {"prompt": "hi", "logprobs": 1}
    with TestClient(create_app(Settings(tiny))) as http:
        text = http.post(f"/v1/{route}", json=body | {"stop": "END", "stream": stream, "max_tokens": 200}).text
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if stream else [text]
    logprobs = list(filter(None, (json.loads(event)["choices"][0]["logprobs"] for event in events)))
    if chat:
        assert (
            bytes(byte for part in logprobs for entry in part["content"] for byte in entry["bytes"]).decode() == shown
        )
    else:
        spelled = "".join(token for part in logprobs for token in part["tokens"])
        assert spelled == shown.replace("é", r"\xc3\xa9")


def test_a_client_that_never_reads_is_dropped(tiny):
    with serve(tiny, "--slots", "2", "--max-queue", "2", "--stall-seconds", "1") as server, socket.socket() as stalled:
        body = json.dumps(LONG | {"n": 4, "stream": True, "logprobs": True, "top_logprobs": 20})
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.http.base_url.port))
        headers = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        stalled.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("qwen_onnx_requests_total") == 4, 60)
        assert server.client.completions.create(model="m", prompt="a", max_tokens=1).usage.completion_tokens == 1


def test_requests_that_outlast_the_drain_get_an_error_in_the_apis_shape(export_of):
    with serve(export_of("qwen3"), "--drain-seconds", "1", slowed=True) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.http.post, "/v1/chat/completions", json=LONG)
        stream = server.client.chat.completions.create(model="m", messages=HI, stream=True, extra_body=LONG)
        wait_until(lambda: server.metric("qwen_onnx_running") == 2)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "shutting_down")
