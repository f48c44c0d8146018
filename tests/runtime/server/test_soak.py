"""2,000 requests from 32 clients on loopback, with cancels and bad bodies mixed in."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from qwen_runtime import Model
from servers import serve, wait_until

REQUESTS, CLIENTS, DISTINCT = 2000, 32, 97
CACHE_BYTES = 128 * 1024  # 16 pages


def new_tokens(number):
    return 12 if number % 13 else 150  # the long ones outgrow the pool


def job(number):
    return {"prompt": f"job {number} " * (1 + number % 19), "temperature": 1, "seed": number}


def send(server, expected, number):
    """What became of one request."""
    body = job(number % DISTINCT) | {"max_tokens": new_tokens(number % DISTINCT)}
    if number % 10 == 3:
        return "refused" if server.http.post("/v1/completions", content=b'{"prompt": ').status_code == 400 else "wrong"
    if number % 2:
        text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    else:
        cancel = number % 10 == 4
        body |= {"stream": True} | ({"max_tokens": 300, "ignore_eos": True} if cancel else {})
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            if cancel:
                return "cancelled"
            events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        text = "".join(event["choices"][0]["text"] for event in events)
    return "right" if text == expected[number % DISTINCT] else "wrong"


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_no_answer_is_lost_or_crossed_and_memory_stays_flat(export_of, precision):
    path, native = export_of("qwen3", "--precision", precision), precision == "int4"
    model = Model(path, kernels="native" if native else "stock")
    flags = ["--threads", "1", "--context", "512", "--kernels", model.info.kernels]
    flags += ["--cache-bytes", str(CACHE_BYTES)] * native
    expected = [model.generate(**job(n), raw=True, max_new_tokens=new_tokens(n)).text for n in range(DISTINCT)]
    outcomes, memory = [], []
    with serve(path, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, 500):
            outcomes += pool.map(lambda number: send(server, expected, number), range(start, start + 500))
            wait_until(lambda: server.metric("qwen_onnx_running") == server.metric("qwen_onnx_waiting") == 0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        if native:
            assert server.metric("qwen_onnx_put_back") > 0
            assert server.metric("qwen_onnx_cache_bytes") <= CACHE_BYTES
    print(f"MiB resident after each 500 requests: {memory}")
    assert {kind: outcomes.count(kind) for kind in set(outcomes)} == {"right": 1600, "refused": 200, "cancelled": 200}
    assert memory[-1] < 1.1 * memory[0]
