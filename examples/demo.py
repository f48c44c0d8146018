"""`make demo`: download a model, export it and stream an answer. MODEL in the environment picks another."""

import os
import shlex
import sys
from pathlib import Path

from qwen_export.cli import main as export_onnx
from qwen_export.read.source import download
from qwen_runtime import InputError
from qwen_runtime.cli.generate import main as ort_generate

PREFERRED, FALLBACK = "Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in two sentences why the sky is blue."


def default_model():
    try:
        download(PREFERRED)
    except InputError as error:
        print(f"{error}\nGoing on with {FALLBACK}.", file=sys.stderr)
        return FALLBACK
    return PREFERRED


def run(name, command, *arguments):
    print(f"\n$ {shlex.join([name, *arguments])}", file=sys.stderr)
    return command(list(arguments))


def main():
    source = os.environ.get("MODEL") or default_model()
    out = str(Path("models") / f"{Path(source).name}.onnx")
    if status := run("export-onnx", export_onnx, source, out):
        return status
    return run("ort-generate", ort_generate, out, "--prompt", PROMPT, "--no-think", "--max-new-tokens", "200")


if __name__ == "__main__":
    sys.exit(main())
