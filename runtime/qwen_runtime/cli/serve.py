"""ort-serve"""

import argparse
import dataclasses
import signal
import socket
import sys
from collections.abc import Sequence

from qwen_runtime.cli.common import Parser, add_model_arguments, run_command
from qwen_runtime.errors import InputError
from qwen_runtime.server.settings import API_KEY_VARIABLE, DEFAULT_CONTEXT, Settings


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("ort-serve", "Serve an exported model behind the OpenAI API.")
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, metavar="P", help="0 picks a free one; default: %(default)s")
    parser.add_argument("--api-key", metavar="KEY", help=f"require this bearer token; default: ${API_KEY_VARIABLE}")
    parser.add_argument("--model-name", metavar="NAME", help="answer to this name only; default: to any")
    parser.add_argument("--context", type=int, metavar="N", help=f"tokens per slot; default: {DEFAULT_CONTEXT}")
    for flag, default, meaning in (
        ("--slots", Settings.slots, "requests that run at once"),
        ("--max-queue", Settings.max_queue, "requests that may wait"),
        ("--max-body-bytes", Settings.max_body_bytes, "the largest request"),
        ("--drain-seconds", 60, "how long SIGTERM waits for open requests"),
    ):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning}; default: {default}")
    return run_command(parser, _serve, argv)


def _serve(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn

        from qwen_runtime.server.app import create_app
    except ImportError as error:
        raise InputError(f'the server needs {error.name}; pip install "./runtime[cpu,serve]"') from error

    settings = Settings(**{item.name: getattr(arguments, item.name) for item in dataclasses.fields(Settings)})
    ipv6 = ":" in arguments.host
    try:
        listener = socket.create_server(
            (arguments.host, arguments.port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {arguments.host} port {arguments.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small writes wait for an ACK
    app = create_app(settings)
    host = f"[{arguments.host}]" if ipv6 else arguments.host
    print(f"{app.description}\nlistening on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    # uvicorn drains on SIGTERM and then raises it again. A drained server has succeeded.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=arguments.drain_seconds)
    uvicorn.Server(config).run([listener])
