"""The documented config on a local Ray instance: two replicas keep their conversations, and one may be killed."""

import importlib
import os
import signal
import socket
from pathlib import Path

import openai
import pytest
import yaml

from servers import wait_until

CONFIG = Path(__file__).parents[2] / "examples/ray-serve.yaml"


def test_service_outlives_a_replica(tiny, model, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv(
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"
    )  # on any system: use loopback, and look for no route out
    # Without this file Ray asks cloud metadata addresses where it runs, even with usage reporting off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    ray = pytest.importorskip("ray")
    from ray import serve

    [application] = yaml.safe_load(CONFIG.read_text())["applications"]
    module, builder = application["import_path"].split(":")
    app = getattr(importlib.import_module(module), builder)(
        application["args"] | {"model": str(tiny), "threads": 1, "context": 256}
    )
    [deployment] = application["deployments"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=10**8)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        app._bound_deployment = app._bound_deployment.options(**deployment)
        serve.run(app)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=3)

        def replicas():
            details = serve.context._get_global_client().get_serve_details()["applications"]["default"]
            return [r["pid"] for r in details["deployments"][deployment["name"]]["replicas"] if r["state"] == "RUNNING"]

        def check_answers():
            for seed in range(6):
                chunks = client.completions.create(model="any", prompt="hi", temperature=1, seed=seed, stream=True)
                expected = model.generate("hi", raw=True, max_new_tokens=16, temperature=1, seed=seed)
                assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text

        for session in "abcdefgh":
            for turn in range(1, 4):
                headers, prompt = {"x-session-id": session}, session * (40 * turn)
                reply = client.completions.create(model="any", prompt=prompt, max_tokens=1, extra_headers=headers)
                assert reply.usage.prompt_tokens_details.cached_tokens >= 40 * (turn - 1) - 4

        victim, _ = replicas()
        check_answers()
        os.kill(victim, signal.SIGKILL)
        check_answers()
        wait_until(lambda: len(pids := replicas()) == 2 and victim not in pids, 120)
        check_answers()
    finally:
        serve.shutdown()
        ray.shutdown()
