"""Open a GGUF as a source."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from qwen_export.read.config import read_config
from qwen_export.read.gguf.file import Stored, read_file
from qwen_export.read.gguf.layout import headers_of
from qwen_export.read.gguf.settings import config_files
from qwen_export.read.gguf.tokenizer import tokenizer_files
from qwen_export.read.gguf.weights import CODE_BITS, FLOATS
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.located import Rounding, Source

# By the most bits that a weight takes in the source: with calibration, and without.
# docs/reference/gguf.md has the measurements.
_PRECISIONS = {4.5: ("int5", "int6"), 5.5: ("int6", "int8"), math.inf: ("int8", "int8")}


def open_gguf(path: Path) -> Source:
    """Its settings go to a folder of their own, under its name, where all that reads a checkpoint's finds them."""
    values, tensors = read_file(path)
    settings = JsonObject(values, str(path))
    files = config_files(settings, tensors)
    tokenizer, files["generation_config.json"]["eos_token_id"] = tokenizer_files(settings)
    scratch = tempfile.TemporaryDirectory(prefix="qwen-onnx-")
    folder = Path(scratch.name, path.name)
    for name, content in (files | tokenizer).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    headers = headers_of(tensors, read_config(folder / "config.json"))
    about = {
        "name": values.get("general.name"),
        "licence": values.get("general.license.name", values.get("general.license")),
    }
    return Source(path, folder, lambda: headers, _rounding(tensors), about, scratch)


def _rounding(tensors: dict[str, Stored]) -> Rounding | None:
    """By the type of most of the layers' weights."""
    counts = Counter[GGMLQuantizationType]()
    for name, stored in tensors.items():
        counts[stored.kind] += math.prod(stored.shape) * name.startswith("blk.")
    [(kind, _)] = counts.most_common(1)
    block, size = GGML_QUANT_SIZES[kind]
    precisions = next(names for most, names in _PRECISIONS.items() if 8 * size / block <= most)
    return None if kind.name in FLOATS else Rounding(f"GGUF {kind.name}", *precisions, CODE_BITS.get(kind))
