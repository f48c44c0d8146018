"""Run the native graph for the gate."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qwen_export.model.ops.portable import LABEL_PREFIX
from qwen_export.verify.probe import sight_at
from qwen_export.write.native_graph import encode
from qwen_runtime.backend.base import Floats, Kind, Span
from qwen_runtime.backend.native_session import NativeSession, pages_for
from qwen_runtime.backend.sight import Placed
from qwen_runtime.cache.base import Place
from qwen_runtime.format.contract import LOGITS, Metadata


def trace_native(
    path: Path, metadata: Metadata, chunks: list[list[int]], cache_type: str, images: Sequence[Placed] = ()
) -> dict[str, Floats]:
    """Each stage's output at every position. Products are exact, so the cache is all that rounds."""
    model = ir.from_proto(onnx.load_from_string(base64.b64decode(metadata.native_graph)))
    labelled = [value for node in model.graph for value in node.outputs if str(value.name).startswith(LABEL_PREFIX)]
    for value in labelled:
        value.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(value)
    names = [*(str(value.name) for value in labelled), LOGITS]
    pages = pages_for(sum(map(len, chunks)))
    session = NativeSession(
        path,
        replace(metadata, native_graph=encode(model)),
        cache_type,
        pages,
        states=len(chunks),
        exact=True,
        streamed=True,
    )
    steps, start = [], 0
    for index, chunk in enumerate(chunks):
        span = (start, len(chunk), len(chunk), 0)
        whole = Span(Kind.PROMPT, Place(start, []), chunk, len(chunk), sight=sight_at(images, start, len(chunk)))
        steps.append(session.run(chunk, [span], list(range(pages)), [(index, index + 1)], names, [whole]))
        start += len(chunk)
    return {
        name.removeprefix(LABEL_PREFIX): np.concatenate([step[index] for step in steps])
        for index, name in enumerate(names)
    }
