"""Measure every figure of the manual on this processor, and write them into it. This takes over an hour.

Run `make library` first. What WORK already holds is not measured again.
"""

import argparse
import json
import re
import shutil
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download

import figure_pages
from contenders import FORMATS, build_ours, file_megabytes, run

HERE = Path(__file__).parent
REAL_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = ("qwen3-0.6b", "qwen2.5-0.5b")
HYBRID = "qwen3.5-0.8b"


def script(name, *arguments):
    return run(sys.executable, HERE / f"{name}.py", *arguments, with_errors=False)


@dataclass
class Bench:
    work: Path
    text: Path
    tokenizer: Path
    llama_cpp: Path

    def folders(self, shape):
        """The checkpoint, and the folder for its models."""
        checkpoint = self.work / shape / "checkpoint"
        if not checkpoint.exists():
            script("make_checkpoint", shape, checkpoint, "--tokenizer", self.tokenizer)
        return checkpoint, checkpoint.parent

    def real_folders(self):
        return Path(snapshot_download(REAL_WEIGHTS, allow_patterns=["*.json", "*.safetensors"])), self.work / "real"

    def ours(self, shape, precision="int4", *flags):
        return build_ours(*self.folders(shape), precision, *flags, quick=True)

    def race(self, shape, precision, *flags):
        checkpoint, work = self.folders(shape)
        script("compare", checkpoint, work, "--precision", precision, "--llama-cpp", self.llama_cpp, *flags)
        return json.loads((work / f"speed-{precision}.json").read_text())


def exporting(bench):
    """It leaves two of the files that `quality` scores."""
    (checkpoint, work), costs = bench.real_folders(), {}
    for precision in ("int8", "int4"):
        command = Path(sys.executable).with_name("export-onnx"), checkpoint, work / f"ours-{precision}/model.onnx"
        *_, seconds, kilobytes = run("time", "-f", "%e %M", *command, "--precision", precision).split()
        costs[precision] = {"seconds": float(seconds), "megabytes": int(kilobytes) * 1024 / 1e6}
    return costs


def quality(bench):
    checkpoint, work = bench.real_folders()
    script("quality", checkpoint, work, "--text", bench.text, "--llama-cpp", bench.llama_cpp)
    return json.loads((work / "quality.json").read_text())


def formats(bench):
    checkpoint, work = bench.folders(SHAPES[0])
    script("formats", checkpoint, work, bench.llama_cpp, "--only", "ours fp32", *FORMATS, "--rounds", 5)
    return json.loads((work / "formats.json").read_text())


def compact(bench):
    sizes = {}
    for precision in ("fp32", "int6", "int5", "int4"):
        path = bench.ours(SHAPES[0], precision, "--compact")
        sizes[f"ours {precision}"] = file_megabytes(path)
        shutil.rmtree(path.parent)
    return sizes


def speed(bench):
    return {shape: bench.race(shape, "int4", "--no-stock", "--rounds", 3, "--deep-rounds", 1) for shape in SHAPES}


def plain(bench):
    return {shape: bench.race(shape, "fp32", "--no-genai", "--depth", 0, "--rounds", 3) for shape in SHAPES}


def many_cores(bench):
    return script("many_cores", bench.ours("qwen2.5-1.5b"), "--rounds", 3, "--threads", 8, 16, 32)


def library(bench):
    return script("library", bench.ours(SHAPES[0]), "--rounds", 5)


def drafts(bench):
    return script("drafts", bench.ours(HYBRID, "int4", "--mtp", "--images"), "--acceptance", 0.8, 0)


def adapters(bench):
    return script("adapters", bench.folders(SHAPES[0])[0], bench.ours(SHAPES[0]))


def disk_cache(bench):
    return script("disk_cache", bench.ours(SHAPES[0]))


def images(bench):
    return script("images", bench.folders(HYBRID)[0], bench.ours(HYBRID, "int4", "--mtp", "--images"), "--rounds", 1)


MEASURES = (
    exporting,
    quality,
    formats,
    compact,
    speed,
    plain,
    many_cores,
    library,
    drafts,
    adapters,
    disk_cache,
    images,
)


def machine():
    fields = dict(re.findall(r"^([\w ]+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vectors = next((name for name in ("avx512_vnni", "avx_vnni", "avx2") if name in fields["flags"].split()), "none")
    return {
        "processor": f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})",
        "vectors": vectors.upper().replace("_", " "),
        **{package: version(package) for package in ("onnxruntime", "onnxruntime-genai")},
    }


def main():
    measures = {measure.__name__: measure for measure in MEASURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder with room for 30 GB")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with Qwen's tokenizer files")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source, natively built in its build/ folder")
    parser.add_argument("--only", nargs="+", choices=measures, default=measures, help="measure just these for now")
    asked = parser.parse_args()
    bench, saved = Bench(asked.work, asked.text, asked.tokenizer, asked.llama_cpp), asked.work / "figures.json"
    asked.work.mkdir(parents=True, exist_ok=True)
    report = json.loads(saved.read_text()) if saved.exists() else {"machine": machine()}
    if report["machine"] != machine():
        sys.exit(f"{saved} is from another machine or other versions; use a new folder")
    for name in asked.only:
        if name not in report:
            print(f"measuring {name}", file=sys.stderr)
            report[name] = measures[name](bench)
            saved.write_text(json.dumps(report, indent=2))
    if missing := measures.keys() - report.keys():
        sys.exit(f"the manual is unchanged, since these are not yet measured: {', '.join(sorted(missing))}")
    figure_pages.write(report, HERE.parent)


if __name__ == "__main__":
    main()
