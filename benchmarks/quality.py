"""KL divergence from the original checkpoint for us and the peers."""

import argparse
import json
import re
from pathlib import Path

import numpy as np

from contenders import FORMATS, THREADS, build_gguf, build_named, build_ours, run
from qwen_export.verify.quality import cut_windows, from_all_logits, original_logits, score
from qwen_runtime import Model
from qwen_runtime.for_export import tokenize_file
from qwen_runtime.format.modelfile import read_metadata

WINDOWS, SIZE = 8, 512
VARIANTS = {
    "stock kernels": {"kernels": "stock"},
    "fp32 cache": {"cache_type": "fp32"},
    "int8 cache": {"cache_type": "int8"},
}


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


def llama_figures(checkpoint, work, model, llama_cpp, text):
    """llama.cpp is scored by its own tool against its own float32 model."""
    base = work / "llama-logits"
    tool = (llama_cpp / "build/bin/llama-perplexity", "-f", text, "-c", SIZE, "--chunks", WINDOWS, "-t", THREADS)
    if not base.exists():
        run(*tool, "-m", build_gguf(checkpoint, work, "F32", llama_cpp), "--kl-divergence-base", base)
    output = run(*tool, "-m", model, "--kl-divergence-base", base, "--kl-divergence")
    kl, same = (float(re.search(rf"{label}:\s+([\d.]+)", output)[1]) for label in (r"Mean\s+KLD", "Same top p"))
    return {"kl": kl, "top_token_agreement": same / 100}


def measure(checkpoint, work, text, llama_cpp, saved):
    report = json.loads(saved.read_text()) if saved.exists() else {}
    if not (missing := [name for name in FORMATS if name not in report and (llama_cpp or "llama" not in name)]):
        return report
    metadata = read_metadata(build_ours(checkpoint, work, "int8"))
    windows = cut_windows(tokenize_file(text, metadata), SIZE, WINDOWS)
    original = list(original_logits(str(checkpoint), windows, metadata))
    for name in missing:
        path = build_named(checkpoint, work, name, llama_cpp, importance_text=text)
        if name.startswith("llama.cpp"):
            report[name] = llama_figures(checkpoint, work, path, llama_cpp, text)
        else:
            logits = genai_logits(path) if name.startswith("genai") else Model(path).logits
            report[name] = score(from_all_logits(logits), windows, iter(original))
        for variant, settings in VARIANTS.items() if name in ("ours int4", "ours int8") else ():
            report[f"{name}, {variant}"] = score(
                from_all_logits(Model(path, **settings).logits), windows, iter(original)
            )
        saved.write_text(json.dumps(report, indent=2))
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with real weights")
    parser.add_argument("work", type=Path, help="a folder for its models and figures; those already there are reused")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path)
    arguments = parser.parse_args()
    work = arguments.work
    report = measure(arguments.checkpoint, work, arguments.text, arguments.llama_cpp, work / "quality.json")
    for name, figures in report.items():
        print(f"{name:<28}KL {figures['kl']:.4f}   same top token {figures['top_token_agreement']:.1%}")
