"""What a default server keeps from web pages, from one client about another, and from any about its memory."""

import base64
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from PIL import Image

from qwen_runtime.server import admission
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.responses.store import Store
from seeing import saved
from servers import KEY, in_process, serve, wait_until

SECRET = "My password is swordfish, and nobody may learn it. " * 2
SYSTEM = "You are a careful assistant, and you answer briefly. " * 2
ASKED = json.dumps({"prompt": "a", "max_tokens": 1})


def status(server, **headers):
    return server.http.post(
        "/v1/completions", content=ASKED, headers={"Content-Type": "text/plain"} | headers
    ).status_code


def test_pages_and_names_from_elsewhere_are_refused(tiny):
    with in_process(tiny) as server:
        for origin in ("https://evil.example", "null", "http://localhost.evil.example", "http://["):
            assert status(server, Origin=origin) == 403
        for host in ("evil.example:8000", "127.0.0.1.evil.example", "localhost.evil.example", "["):
            assert status(server, Host=host) == 403
        assert "--allow-host" in server.http.get("/health", headers={"Host": "evil.example"}).text
        for host in ("localhost:1", "LOCALHOST.", "[::1]:80", "192.168.1.5", "host.docker.internal"):
            assert status(server, Host=host) == 200
        assert status(server, Origin="http://localhost:3000") == status(server, Origin="vscode-webview://a") == 200
        assert server.http.head("/health").status_code == server.http.head("/v1/models").status_code == 200
    with in_process(tiny, cors_origin="https://app.example", allow_host="*.example") as server:
        assert status(server, Origin="https://app.example", Host="llm.example:443") == 200
        assert status(server, Origin="https://other.example") == status(server, Host="example.com") == 403


def test_a_server_on_another_address_answers_to_any_name_but_to_no_page(tiny, monkeypatch):
    from fastapi.testclient import TestClient

    from qwen_runtime.cli import serve as command

    apps, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: create(("127.0.0.1", 0)))
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 8000))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("qwen_runtime.server.request_log.log_to_standard_error", lambda: None)
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: apps.append(server.config.app))
    assert command.main([str(tiny), "--host", "0.0.0.0"]) == 0
    client = TestClient(apps[0], base_url="http://127.0.0.1")
    assert client.get("/health", headers={"Host": "llm.example"}).status_code == 200
    assert client.get("/health", headers={"Origin": "https://evil.example"}).status_code == 403


def cached(server, route, **fields):
    system, question = {"role": "system", "content": SYSTEM}, {"role": "user", "content": SECRET}
    body = {
        "chat/completions": {"messages": [system, question], "max_tokens": 1},
        "completions": {"prompt": SECRET, "max_tokens": 1},
        "responses": {"input": [system, question], "max_output_tokens": 1},
        "messages": {"system": SYSTEM, "messages": [question], "max_tokens": 1},
    }[route]
    usage = server.http.post(f"/v1/{route}", json=body | fields).json()["usage"]
    return usage.get("cache_read_input_tokens", 0) + sum(
        each.get("cached_tokens", 0) for each in usage.values() if isinstance(each, dict)
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_users_share_only_the_system_prompt_and_salts_nothing(export_of, family, kernels):
    shared = len(f"_system\n{SYSTEM}_\n_user\n")
    with in_process(export_of(family, "--precision", "int8"), kernels=kernels) as server:
        for number, (route, field) in enumerate(
            [
                ("chat/completions", lambda name: {"user": name}),
                ("chat/completions", lambda name: {"safety_identifier": name}),
                ("responses", lambda name: {"prompt_cache_key": name}),
                ("messages", lambda name: {"metadata": {"user_id": name}}),
            ]
        ):
            first, again, other = (cached(server, route, **field(f"{name}{number}")) for name in "aab")
            assert max(first, other) <= shared and again > shared + 80
            assert other > shared - 4 or family == "qwen3_5"  # a recurrent state has no snapshot there yet
        assert cached(server, "chat/completions") <= shared
        for route in ("chat/completions", "completions", "responses", "messages"):
            first, again, other = (cached(server, route, cache_salt=name + route) for name in "aab")
            assert (first, other) == (0, 0) and again > 80
        assert [cached(server, "completions", user=name) > 0 for name in "aab"] == [False, True, False]


def test_scoring_reads_no_other_users_prompt(tiny):
    with in_process(tiny) as server:
        cached(server, "completions", cache_salt="a", echo=True, logprobs=0)
        assert cached(server, "completions") == 0


def test_one_users_conversations_in_claude_code_share_a_cache(tiny):
    with in_process(tiny) as server:
        ids = [json.dumps({"device_id": device, "session_id": digit * 36}) for device, digit in ("a1", "a2", "b3")]
        _, same, other = (cached(server, "messages", metadata={"user_id": each}) for each in ids)
    assert same > other + 80


def begin_a_request(connection, server):
    connection.connect(("127.0.0.1", server.http.base_url.port))
    connection.sendall(f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\n".encode())
    connection.sendall(b"Content-Length: 9\r\n\r\n{")
    time.sleep(0.2)  # so that it comes before the next


def test_a_place_is_taken_before_a_body_is_read_and_freed_if_it_stalls(tiny):
    with in_process(tiny, slots=1, max_queue=0, stall_seconds=1) as server, socket.socket() as slow:
        begin_a_request(slow, server)
        wait_until(lambda: status(server) == 429)
        assert b" 408 " in slow.recv(100)
        wait_until(lambda: status(server) == 200)


def test_pixels_count_against_the_bound(seeing_export, monkeypatch):
    monkeypatch.setattr(admission, "_LEAST_BYTES", 2**20)
    url = "data:;base64," + base64.b64encode(saved(Image.new("RGB", (1024, 1024)))).decode()
    body = {"messages": [{"role": "user", "content": [{"image_url": url}]}]}
    with in_process(seeing_export("qwen3_5", "--precision", "int8"), max_body_bytes=2**16) as server:
        with socket.socket() as other:
            begin_a_request(other, server)
            wait_until(lambda: server.http.post("/tokenize", json=body).status_code == 429)
        wait_until(lambda: server.http.post("/tokenize", json=body).status_code == 200)  # alone, it has room


@pytest.mark.skipif(not psutil.LINUX, reason="the peak of memory is read from Linux")
def test_large_images_and_uploads_at_once_stay_within_the_bound(seeing_export):
    png = saved(Image.new("RGB", (8192, 8192)), compress_level=1)
    urls = ["data:;base64," + base64.b64encode(png + bytes(number)).decode() for number in range(4)]
    images = [json.dumps({"messages": [{"role": "user", "content": [{"image_url": url}]}]}).encode() for url in urls]
    upload = json.dumps({"prompt": "a", "padding": "a" * 60 * 2**20}).encode()

    def peak():
        with open(f"/proc/{server.process.pid}/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024

    def send(body):
        return httpx.post(f"{server.url}/tokenize", content=body, headers={"x-api-key": KEY}, timeout=99).status_code

    with serve(seeing_export("qwen3_5", "--precision", "int8")) as server, ThreadPoolExecutor(12) as pool:
        before = peak()
        assert set(pool.map(send, images + [upload] * 8)) == {200}
        assert peak() - before < 768 * 2**20  # all at once, they take 3 GiB


def test_a_turn_stores_only_what_is_new():
    store, photo, turn = Store(2**22), [{"content": "a" * 2**23}], None
    store.put(store.begin(None, []), {"id": "another's", "output": []})
    for number in range(7):
        store.put(turn := store.begin(turn, photo), {"id": str(number), "output": []})
    store.delete("0")
    assert store.response("another's") and store.get("6").conversation() == photo * 7
    with pytest.raises(Problem) as refusal:
        store.begin(turn, photo)
    assert "store: false" in refusal.value.message
    store.put(store.begin(None, photo * 2), {"id": "new", "output": []})  # for which the whole conversation has to go
    assert list(store._turns) == ["new"] and store._bytes == store.get("new").size
