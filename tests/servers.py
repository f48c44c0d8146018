"""Start ort-serve for a test, and read its metrics."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from qwen_runtime.server.app import create_app
from qwen_runtime.server.settings import Settings
from scripted import script

KEY = "sesame"
# The real command, with each step slowed so that a test can act while a request is running.
SLOWED = """
import sys, time
from qwen_runtime.cli.serve import main
from qwen_runtime.runners.native.runner import NativeRunner
forward = NativeRunner.forward
NativeRunner.forward = lambda *arguments: (time.sleep(0.02), forward(*arguments))[1]
sys.exit(main())
"""


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def serve(path, *flags, slowed=False):
    command = [sys.executable, "-c", SLOWED] if slowed else [Path(sys.executable).with_name("ort-serve")]
    with subprocess.Popen(
        [*command, path, "--port", "0", "--api-key", KEY, *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            banner = process.stderr.readline() + process.stderr.readline()
            yield Server(process, re.search(r"http://127\.0\.0\.1:\d+", banner)[0])
        finally:
            process.kill()
        assert "Traceback" not in (log := process.stderr.read()), log


@contextmanager
def in_process(path, **settings):
    """The app on a thread of this process, where a test can script its model."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(Settings(path, api_key=KEY, **settings)), log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Server(None, f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def scripted(monkeypatch, path, reply, **settings):
    monkeypatch.setattr("qwen_runtime.engine.engine.Engine.preallocate", lambda engine: script(engine, [reply]))
    return in_process(path, **settings)
