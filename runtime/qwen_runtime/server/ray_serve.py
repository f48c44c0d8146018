"""The same app as Ray Serve replicas. Needs the `ray` extra; docs/guides/serve.md has a config."""

from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from qwen_runtime.server.app import create_app
from qwen_runtime.server.settings import Settings


def build(arguments: dict[str, Any]) -> Any:
    """A Ray Serve application builder. Its arguments are the fields of Settings."""
    settings = Settings(**arguments)
    settings = replace(settings, api_key=settings.key)  # a replica's node may lack the environment variable

    def replica_app() -> FastAPI:  # runs inside each replica, so each loads its own model
        return create_app(settings)

    # Ray's router holds back what a replica's own queue would refuse.
    deployment = serve.deployment(name="qwen-onnx", max_ongoing_requests=settings.slots + settings.max_queue)
    return deployment(serve.ingress(replica_app)()).bind()
