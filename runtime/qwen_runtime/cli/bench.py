"""ort-bench"""

import argparse
import json
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qwen_runtime.backend.session import Session
from qwen_runtime.cli.common import Parser, add_model_arguments, integers, model_arguments, run_command
from qwen_runtime.engine.request import Request
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel

_PROFILED_STEPS = 8


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("ort-bench", "Measure an exported model on random prompts, with speculation off.")
    add_model_arguments(parser)
    parser.add_argument("--depths", type=integers, metavar="16,512", help="prompt lengths to prefill and decode after")
    parser.add_argument("--new-tokens", type=int, default=32, metavar="N", help="decode steps per run; default: 32")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="the median is reported; default: 3")
    parser.add_argument("--context", type=int, metavar="N", help="the cache's capacity; default: what the runs need")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return run_command(parser, _bench, argv)


def _bench(arguments: argparse.Namespace) -> None:
    if min(arguments.new_tokens, arguments.runs, *(arguments.depths or [])) < 1:
        raise InputError("--depths, --new-tokens and --runs must be 1 or more")
    started = time.perf_counter()
    model = LoadedModel(arguments.model, context=arguments.context, **model_arguments(arguments))
    report: dict[str, Any] = {"load_seconds": time.perf_counter() - started, "threads": model.engine.session.threads}
    room = model.context - arguments.new_tokens - 1
    depths = arguments.depths or sorted({max(1, min(depth, room)) for depth in (16, 512)})
    if max(depths) > room:
        raise InputError(f"{max(depths)} + {arguments.new_tokens + 1} tokens do not fit a context of {model.context}")
    random = np.random.default_rng(0)

    def run(depth: int) -> dict[str, float]:
        return _measure(model, random.integers(model.metadata.vocab_size, size=depth).tolist(), arguments.new_tokens)

    report["first_token_seconds"] = run(depths[0])["first_token_seconds"]  # cold, as a user's first request is
    report["depths"] = []
    for depth in depths:
        runs = [run(depth) for _ in range(arguments.runs)]
        report["depths"].append({"depth": depth} | {key: statistics.median(r[key] for r in runs) for key in runs[0]})
    report["peak_memory_bytes"] = peak_memory()
    device = arguments.device or model.metadata.device
    with tempfile.TemporaryDirectory() as folder:
        profiled = Session(
            model.path, model.metadata, device=device, threads=arguments.threads, profile_prefix=Path(folder, "p")
        )
        report["operators"] = _profile(profiled, min(depths[-1], 512), min(_PROFILED_STEPS, arguments.new_tokens))
    print(json.dumps(report) if arguments.json else _table(report))


def _measure(model: LoadedModel, prompt: list[int], steps: int) -> dict[str, float]:
    options = {"max_new_tokens": steps + 1, "ignore_eos": True, "speculate": False, "seed": 0}
    request: Request = model.request(prompt, options | {"temperature": model.metadata.sampling.get("temperature") or 1})
    busy = [model.engine.session.busy_seconds for _ in model.pieces(request)]
    prefill, decode = request.first_token_at - request.started_at, request.last_token_at - request.first_token_at
    return {
        "first_token_seconds": prefill,
        "prefill_tokens_per_second": (len(prompt) - request.cached_tokens) / prefill,
        "decode_tokens_per_second": steps / decode,
        "share_in_onnxruntime": (busy[-1] - busy[0]) / decode,
    }


def _profile(session: Session, depth: int, steps: int) -> dict[str, dict[str, float]]:
    """Milliseconds by operator, for one prefill and for a decode step after it."""
    session.reserve(1, depth + steps)
    session.forward(0, [[0] * depth], [0])
    for step in range(steps):
        session.forward(0, [[0]], [depth + step])
    events = json.loads(session.end_profiling().read_bytes())
    decoding_from = sorted(event["ts"] for event in events if event["name"] == "model_run")[1]
    prefill, decode = Counter[str](), Counter[str]()
    for event in events:
        if event["name"].endswith("_kernel_time"):
            (decode if event["ts"] >= decoding_from else prefill)[event["args"]["op_name"]] += event["dur"]
    return {op: {"prefill_ms": prefill[op] / 1e3, "decode_ms": us / 1e3 / steps} for op, us in decode.most_common()}


def peak_memory() -> int:
    """The most that this process has had resident. Off Linux and Windows, what it has now."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))


def _table(report: dict[str, Any]) -> str:
    lines = [
        f"load {report['load_seconds']:.2f} s, then first token {report['first_token_seconds']:.3f} s; "
        f"peak memory {report['peak_memory_bytes'] / 1e6:.0f} MB; {report['threads']} threads",
        "",
        "depth  first token s  prefill tok/s  decode tok/s  step in ONNX Runtime",
    ]
    row = (
        "{depth:5}  {first_token_seconds:13.3f}  {prefill_tokens_per_second:13.1f}  "
        "{decode_tokens_per_second:12.1f}  {share_in_onnxruntime:20.1%}"
    )
    lines += [row.format(**figures) for figures in report["depths"]]
    lines += ["", f"{'operator (profiled)':<34}prefill ms  decode ms"]
    operators = list(report["operators"].items())[:12]
    lines += [f"{op:<34}{times['prefill_ms']:10.2f}  {times['decode_ms']:9.3f}" for op, times in operators]
    return "\n".join(lines)
