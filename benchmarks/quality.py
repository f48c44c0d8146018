"""KL divergence from the original checkpoint for us and the peers, and a plot of it against decoding speed."""

import argparse
import json
import re
from pathlib import Path

import numpy as np

from contenders import GGUF_TYPES, THREADS, build_genai, build_gguf, build_ours, run
from qwen_export.verify.quality import cut_windows, original_logits, score
from qwen_runtime import Model
from qwen_runtime.for_export import tokenize_file
from qwen_runtime.format.modelfile import read_metadata

WINDOWS, SIZE = 8, 512
COLOURS = {"ours": "#1565c0", "genai": "#e65100", "llama.cpp": "#2e7d32"}


def genai_logits(folder):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))

    def logits(ids):
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(ids) + 1)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(ids)
        return np.array(generator.get_output("logits")[0])

    return logits


def llama_figures(checkpoint, work, kind, llama_cpp, text):
    """llama.cpp is scored by its own tool against its own float32 model."""
    base = work / "llama-logits"
    tool = (llama_cpp / "build/bin/llama-perplexity", "-f", text, "-c", SIZE, "--chunks", WINDOWS, "-t", THREADS)
    if not base.exists():
        run(*tool, "-m", build_gguf(checkpoint, work, "F32", llama_cpp), "--kl-divergence-base", base)
    model = build_gguf(checkpoint, work, kind, llama_cpp)
    output = run(*tool, "-m", model, "--kl-divergence-base", base, "--kl-divergence")
    kl, same = (float(re.search(rf"{label}:\s+([\d.]+)", output)[1]) for label in (r"Mean\s+KLD", "Same top p"))
    return {"kl": kl, "top_token_agreement": same / 100}


def measure(checkpoint, work, text, llama_cpp):
    ours = {precision: build_ours(checkpoint, work, precision) for precision in GGUF_TYPES}
    metadata = read_metadata(ours["int8"])
    windows = cut_windows(tokenize_file(text, metadata), SIZE, WINDOWS)
    original, report = list(original_logits(str(checkpoint), windows, metadata)), {}
    for precision, path in ours.items():
        report[f"ours {precision}"] = score(Model(path).logits, windows, iter(original))
        report[f"stock {precision}"] = score(Model(path, kernels="stock").logits, windows, iter(original))
        for kind in ("fp32", "int8"):
            report[f"ours {precision}, {kind} cache"] = score(
                Model(path, cache_type=kind).logits, windows, iter(original)
            )
        report[f"genai {precision}"] = score(
            genai_logits(build_genai(checkpoint, work, precision)), windows, iter(original)
        )
        if llama_cpp:
            report[f"llama.cpp {precision}"] = llama_figures(checkpoint, work, GGUF_TYPES[precision], llama_cpp, text)
    return report


def plot(report, speed_folder, out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for precision, gguf in GGUF_TYPES.items():
        speeds = json.loads((speed_folder / f"speed-{precision}.json").read_text())["decode, tok/s"]
        for kind in COLOURS.keys() & speeds.keys():
            point = report[f"{kind} {precision}"]["kl"], speeds[kind]
            name = f"llama.cpp {gguf}" if kind == "llama.cpp" else f"{kind.replace('ours', 'qwen-onnx')} {precision}"
            axes.scatter(*point, color=COLOURS[kind], s=60, zorder=2)
            offset, side = (-8, "right") if kind == "ours" else (8, "left")
            axes.annotate(name, point, xytext=(offset, -3), textcoords="offset points", ha=side, color=COLOURS[kind])
    axes.set(xscale="log", xlim=(0.0005, 2), ylim=(0, 1.1 * axes.get_ylim()[1]), title="Up and to the left is better")
    axes.set(
        xlabel="KL divergence from the original, nats", ylabel=f"decode, tokens a second ({speed_folder.name} shape)"
    )
    axes.grid(alpha=0.3)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with real weights")
    parser.add_argument("work", type=Path, help="a folder for its models and figures; those already there are reused")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument(
        "--plot", type=Path, nargs=2, metavar=("SPEED_WORK", "OUT.png"), help="compare.py's work folder"
    )
    arguments = parser.parse_args()
    saved = arguments.work / "quality.json"
    if not saved.exists():
        figures = measure(arguments.checkpoint, arguments.work, arguments.text, arguments.llama_cpp)
        saved.write_text(json.dumps(figures, indent=2))
    report = json.loads(saved.read_text())
    for name, figures in report.items():
        print(f"{name:<24}KL {figures['kl']:.4f}   same top token {figures['top_token_agreement']:.1%}")
    if arguments.plot:
        plot(report, *arguments.plot)
