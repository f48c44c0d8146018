"""Run the native graph for the gate."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qwen_export.model.ops.portable import LABEL_PREFIX
from qwen_export.verify.errors import describe, refuse
from qwen_export.verify.probe import probe_ids, probe_loading, sight_at
from qwen_export.write.native_graph import encode
from qwen_runtime.format.contract import LOGITS, Metadata
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Floats, Kind, Span
from qwen_runtime.runners.native.runner import NativeRunner
from qwen_runtime.runners.sight import Placed


def run_exactly(
    path: Path,
    metadata: Metadata,
    ids: list[int],
    names: list[str],
    cache_type: str = "fp32",
    images: Sequence[Placed] = (),
    hidden: Floats | None = None,
) -> list[Floats]:
    """Those outputs at every position, from a prompt and one step on top of it. Only the cache rounds."""
    runner = NativeRunner(path, metadata, probe_loading(ids, cache_type=cache_type, exact=True))
    claim, steps = runner.cache.open(ids, len(ids)), []
    assert claim is not None
    for start, end in [(0, len(ids) - 1), (len(ids) - 1, len(ids))]:
        span = Span(Kind.PROMPT, runner.cache.place(claim), ids[start:end], end - start)
        span = span._replace(
            sight=sight_at(images, start, end - start), hidden=None if hidden is None else hidden[start:end]
        )
        steps.append(runner.session.run([span], names))
        runner.cache.commit(claim, span.tokens)
    return [np.concatenate(parts) for parts in zip(*steps, strict=True)]


def trace_native(
    path: Path, metadata: Metadata, ids: list[int], cache_type: str, images: Sequence[Placed] = ()
) -> dict[str, Floats]:
    """Each stage's output."""
    model = ir.from_proto(onnx.load_from_string(base64.b64decode(metadata.native_graph)))
    labelled = [value for node in model.graph for value in node.outputs if str(value.name).startswith(LABEL_PREFIX)]
    for value in labelled:
        value.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(value)
    names = [*(str(value.name) for value in labelled), LOGITS]
    outputs = run_exactly(path, replace(metadata, native_graph=encode(model)), ids, names, cache_type, images)
    return {name.removeprefix(LABEL_PREFIX): rows for name, rows in zip(names, outputs, strict=True)}


def check_same_bits(ordinary: Path, compact: Path) -> None:
    ids = probe_ids(read_metadata(ordinary))
    expected, actual = (trace_native(path, read_metadata(path), ids, "fp32") for path in (ordinary, compact))
    for stage, rows in expected.items():
        if not np.array_equal(actual[stage], rows):
            refuse(f"{describe(stage)} is the first at which the compact file differs from the ordinary one")
