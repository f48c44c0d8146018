"""ort-serve"""

import signal
import socket
import sys
from dataclasses import replace
from typing import Any

import click

from qwen_runtime.cli.common import MODEL, PATH, Command, Decorator, fetch_model, model_option, serving_options, topic
from qwen_runtime.errors import InputError
from qwen_runtime.server.settings import API_KEY_VARIABLE, STOCK_CONTEXT, Settings

_network = topic("Network")
_limit = topic("Limits")


def _count(flag: str, default: int, meaning: str) -> Decorator:
    return _limit(flag, type=int, default=default, metavar="N", help=f"{meaning}; default: {default}")


@click.command("ort-serve", cls=Command)
@click.argument("model", type=MODEL, nargs=-1, required=True)
@serving_options
@model_option(
    "--model-name", multiple=True, metavar="NAME", help="once for each model; default: its own, or any if alone"
)
@model_option("--alias", multiple=True, metavar="THEIRS=OURS", help="a client's name for a model; * matches any text")
@model_option("--chat-template", type=PATH, metavar="FILE", help="Jinja, in place of the export's")
@_network("--host", default="127.0.0.1", metavar="HOST", help="default: 127.0.0.1")
@_network("--port", type=int, default=8000, metavar="P", help="0 picks a free one; default: 8000")
@_network("--api-key", metavar="KEY", help=f"require this key; default: ${API_KEY_VARIABLE}")
@_network("--cors-origin", multiple=True, metavar="ORIGIN", help="let pages from here call; may be repeated")
@_network("--allow-host", multiple=True, metavar="NAME", help="also answer to this name; may be repeated")
@_limit(
    "--context",
    type=int,
    metavar="N",
    help=f"the longest sequence; default: the model's if the cache has room, or {STOCK_CONTEXT} on stock kernels",
)
@_count("--slots", Settings.slots, "requests that run at once")
@_count("--max-queue", Settings.max_queue, "requests that may wait")
@_limit("--max-body-bytes", type=int, metavar="N", help="the largest request; default: 4 MiB, or 64 with images")
@_count("--stall-seconds", Settings.stall_seconds, "how long to wait for a client to send or read")
@_count("--drain-seconds", 60, "how long SIGTERM waits for open requests")
def _command(host: str, port: int, drain_seconds: int, model_name: tuple[str, ...], **flags: Any) -> None:
    """Serve each MODEL, a file written by export-onnx or a hub id, behind OpenAI's and Anthropic's APIs."""
    try:
        import uvicorn

        from qwen_runtime.server.app import create_app
        from qwen_runtime.server.request_log import log_to_standard_error
        from qwen_runtime.server.strangers import is_loopback
    except ImportError as error:
        raise InputError(f'the server needs {error.name}; pip install "./runtime[cpu,serve]"') from error

    settings = Settings(**flags, model_name=[name for name in model_name if name])
    ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small writes wait for an ACK
    if not settings.hosts and not is_loopback(listener.getsockname()[0]):
        settings = replace(settings, allow_host="*")  # its names on the network are not known here
    elif not ipv6 and host:
        settings = replace(settings, allow_host=[*settings.hosts, host])
    for given in filter(None, [*settings.sources.values(), settings.draft]):
        fetch_model(given)  # only a command runs the exporter
    app = create_app(settings)
    log_to_standard_error()
    address = f"[{host}]" if ipv6 else host
    print(f"{app.description}\nlistening on http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    # uvicorn drains on SIGTERM and then raises it again. A drained server has succeeded.
    for number in (signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):  # Windows sends Ctrl-Break instead
        signal.signal(number, lambda *_: sys.exit(0))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_seconds)
    uvicorn.Server(config).run([listener])


main = _command.run
