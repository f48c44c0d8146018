"""ort-bench"""

import json
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from qwen_runtime.cli.common import Command, integers, loads_model, model_option, topic
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.runners.base import Kind, Runner, Span
from qwen_runtime.runners.loading import Loading

_PROFILED_STEPS = 8

_runs = topic("Runs")


@click.command("ort-bench", cls=Command)
@loads_model
@model_option("--context", type=int, metavar="N", help="the longest sequence; default: what the runs need")
@_runs("--depths", type=integers, metavar="16,512", help="prompt lengths to prefill and decode after")
@_runs("--new-tokens", type=int, default=32, metavar="N", help="decode steps per run; default: 32")
@_runs("--runs", type=int, default=3, metavar="N", help="the median is reported; default: 3")
@_runs("--json", "as_json", is_flag=True, help="print one JSON object")
def _command(model: Path, depths: list[int] | None, new_tokens: int, runs: int, as_json: bool, **loading: Any) -> None:
    """Measure a file written by export-onnx on random prompts, with speculation off."""
    if min(new_tokens, runs, *(depths or [])) < 1:
        raise InputError("--depths, --new-tokens and --runs must be 1 or more")
    started = time.perf_counter()
    loaded = LoadedModel(model, Loading(**loading))
    report: dict[str, Any] = {"load_seconds": time.perf_counter() - started, "threads": loaded.info.threads}
    report |= {"kernels": loaded.info.kernels, "cache_type": loaded.info.cache_type}
    room = loaded.context - new_tokens - 1
    depths = depths or sorted({max(1, min(depth, room)) for depth in (16, 512)})
    if max(depths) > room:
        raise InputError(f"{max(depths)} + {new_tokens + 1} tokens do not fit a context of {loaded.context}")
    random = np.random.default_rng(0)

    def run(depth: int) -> dict[str, float]:
        return _measure(loaded, random.integers(loaded.metadata.vocab_size, size=depth).tolist(), new_tokens)

    report["first_token_seconds"] = run(depths[0])["first_token_seconds"]  # cold, as a user's first request is
    report["depths"] = []
    for depth in depths:
        samples = [run(depth) for _ in range(runs)]
        medians = {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
        report["depths"].append({"depth": depth} | medians)
    report["peak_memory_bytes"] = peak_memory()
    with tempfile.TemporaryDirectory() as folder:
        loading["cuda_graph"] = False  # a replayed step has no operators to time
        profiled = LoadedModel(model, Loading(**loading, profile_prefix=Path(folder, "profile")))
        report["operators"] = _profile(profiled.engine.runner, min(depths[-1], 512), min(_PROFILED_STEPS, new_tokens))
    print(json.dumps(report) if as_json else _table(report))


main = _command.run


def _measure(model: LoadedModel, prompt: list[int], steps: int) -> dict[str, float]:
    options = {"max_new_tokens": steps + 1, "ignore_eos": True, "speculate": False, "seed": 0}
    options["temperature"] = model.metadata.sampling.get("temperature") or 1
    request = make_request(model, prompt, options)
    busy = [model.engine.runner.session.busy_seconds for _ in model.engine.pieces(request)]
    prefill, decode = request.first_token_at - request.started_at, request.last_token_at - request.first_token_at
    return {
        "first_token_seconds": prefill,
        "prefill_tokens_per_second": (len(prompt) - request.cached_tokens) / prefill,
        "decode_tokens_per_second": steps / decode,
        "share_in_onnxruntime": (busy[-1] - busy[0]) / decode,
    }


def _profile(runner: Runner, depth: int, steps: int) -> dict[str, dict[str, float]]:
    """Milliseconds by operator, for one prefill and for a decode step after it."""
    claim = runner.cache.open([0] * (depth + steps), depth + steps)
    assert claim is not None
    for kind, tokens in [(Kind.PROMPT, [0] * depth), *[(Kind.DECODE, [0])] * steps]:
        runner.forward([Span(kind, runner.cache.place(claim), tokens, 1)])
        runner.cache.commit(claim, tokens)
    events = json.loads(runner.session.end_profiling().read_bytes())
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    prefill_from, decoding_from = starts[-steps - 1], starts[-steps]
    prefill, decode = Counter[str](), Counter[str]()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= prefill_from:
            (decode if event["ts"] >= decoding_from else prefill)[event["args"]["op_name"]] += event["dur"]
    return {op: {"prefill_ms": prefill[op] / 1e3, "decode_ms": us / 1e3 / steps} for op, us in decode.most_common()}


def peak_memory() -> int:
    """The most that this process has had resident."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))


def _table(report: dict[str, Any]) -> str:
    lines = [
        f"load {report['load_seconds']:.2f} s, then first token {report['first_token_seconds']:.3f} s; "
        f"peak memory {report['peak_memory_bytes'] / 1e6:.0f} MB; {report['threads']} threads; "
        f"{report['kernels']} kernels, {report['cache_type']} cache",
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
