"""Build each contender's model from one checkpoint, with the settings that are fairest to it."""

import json
import subprocess
import sys
from pathlib import Path

THREADS = 2
GGUF_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}


def run(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def build_ours(checkpoint, work, precision):
    out = work / f"ours-{precision}" / "model.onnx"
    if not out.exists():
        run(Path(sys.executable).with_name("export-onnx"), checkpoint, out, "--precision", precision)
    return out


def build_genai(checkpoint, work, precision, *options):
    out = work / "-".join(["genai", precision, *options])
    path = out / "genai_config.json"
    if not path.exists():
        builder = (sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-c", work / "cache")
        run(*builder, "-i", checkpoint, "-o", out, "-p", precision, "--extra_options", "hf_token=false", *options)
        config = json.loads(path.read_text())
        config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = THREADS
        path.write_text(json.dumps(config))
    return out


def build_gguf(checkpoint, work, kind, llama_cpp):
    source = "F32" if kind == "F32" else "BF16"  # the checkpoints' own type
    full, out = work / f"{source}.gguf", work / f"{kind}.gguf"
    if not out.exists():
        if not full.exists():
            run(
                sys.executable,
                llama_cpp / "convert_hf_to_gguf.py",
                checkpoint,
                "--outfile",
                full,
                "--outtype",
                source.lower(),
            )
        if out != full:
            run(llama_cpp / "build/bin/llama-quantize", full, out, kind)
    return out
