"""Replay an agent-like trace against ort-serve and llama-server: one long system prompt, several users, short turns."""

import argparse
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import openai

from contenders import THREADS

USERS, TURNS, SYSTEM_WORDS, TURN_WORDS, ANSWER_TOKENS, CONTEXT = 4, 4, 1000, 24, 32, 2048
WORDS = ["order", "table", "file", "send", "check", "open", "list", "user", "report", "date", "price", "find", "the"]


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@contextmanager
def serving(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(part) for part in (*command, "--host", "127.0.0.1", "--port", port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health").status_code == 200:
                        break
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            process.kill()


def converse(client, user):
    """Each turn's seconds to its first token, and its tokens. Past answers are scripted, so both read the same."""
    messages, turns = [{"role": "system", "content": words(SYSTEM_WORDS, 0)}], []
    for turn in range(TURNS):
        messages.append({"role": "user", "content": words(TURN_WORDS, f"{user} {turn}")})
        started, first = time.perf_counter(), None
        options = {"max_tokens": ANSWER_TOKENS, "temperature": 1, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(
            model="any", messages=messages, stream=True, extra_body={"ignore_eos": True}, **options
        ):
            if first is None and chunk.choices and chunk.choices[0].delta.content:
                first = time.perf_counter() - started
        turns.append((first, chunk.usage.completion_tokens))
        messages.append({"role": "assistant", "content": words(ANSWER_TOKENS, f"{user} {turn} answer")})
    return turns


def replay(command):
    with serving(command) as client, ThreadPoolExecutor(USERS) as pool:
        started = time.perf_counter()
        users = list(pool.map(partial(converse, client), range(USERS)))
        seconds = time.perf_counter() - started
    return {
        "tokens a second": sum(tokens for turns in users for _, tokens in turns) / seconds,
        "first token of a first turn, s": statistics.median(turns[0][0] for turns in users),
        "first token of a later turn, s": statistics.median(first for turns in users for first, _ in turns[1:]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, natively built in its build/ folder")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours = [Path(sys.executable).with_name("ort-serve"), arguments.model, "--threads", THREADS, "--context", CONTEXT]
    theirs = [arguments.llama_cpp / "build/bin/llama-server", "-m", arguments.gguf, "-t", THREADS, "-tb", THREADS]
    theirs += ["--parallel", USERS, "-c", USERS * CONTEXT]
    pairs = [(replay(ours), replay(theirs)) for _ in range(arguments.rounds)]
    for name in pairs[0][0]:
        medians = [statistics.median(pair[side][name] for pair in pairs) for side in (0, 1)]
        ratio = statistics.median(a[name] / b[name] for a, b in pairs)
        print(f"{name:<32}ort-serve {medians[0]:.3g}   llama-server {medians[1]:.3g}   ratio {ratio:.2f}")
