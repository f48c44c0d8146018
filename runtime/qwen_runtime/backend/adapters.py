"""The adapters of one model, in one pool of bytes that every product of its native graph is given."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qwen_runtime.backend.base import Adapter, ExtraInputs, Span
from qwen_runtime.errors import InputError
from qwen_runtime.format import graph_parts as onnx
from qwen_runtime.format.adapter_file import read_body, read_header
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.integrity import weights_id
from qwen_runtime.format.protobuf import message_of, parts_of

PRODUCTS = (b"Product", b"NormedProduct")
_POOL, _SPANS = b"adapters", b"adapter_spans"
_FIRST_INPUT = 3  # runtime/native/ort/adapted.h
_ALIGNMENT = 64
_NONE = -1

_log = logging.getLogger("qwen_runtime")


class Adapters(ExtraInputs):
    def __init__(self, files: Mapping[str, str | os.PathLike[str]], model: Path, metadata: Metadata) -> None:
        paths = {name: Path(file) for name, file in files.items()}
        headers = {name: read_header(path) for name, path in paths.items()}
        own = weights_id(model, metadata)
        for name, header in headers.items():
            if header.base == metadata.data_id == "":  # neither says anything to hold it to
                _log.warning("%s: does not record its base; convert it again with --for %s", paths[name], model)
            elif header.base != own:
                raise InputError(
                    f"{paths[name]}: was made for another export than {model.name}; convert it again with --for {model}"
                )
        pool = np.empty(sum(header.size + _ALIGNMENT for header in headers.values()), np.uint8)
        self.by_name: dict[str, Adapter] = {}
        offset = 0
        for name, header in headers.items():
            offset += -(pool.ctypes.data + offset) % _ALIGNMENT
            read_body(paths[name], header, pool[offset : offset + header.size].data)
            self.by_name[name] = Adapter(offset, header.digest.encode())
            offset += header.size
        self._pool = ort.OrtValue.ortvalue_from_numpy(pool)

    def added_to(self, graph: bytes) -> bytes:
        parts, number = onnx.graph_of(graph), 0
        parts[onnx.GRAPH_INPUT] += [onnx.tensor_input(_POOL, onnx.UINT8), onnx.tensor_input(_SPANS, onnx.INT64)]
        for index, node in enumerate(map(parts_of, parts[onnx.GRAPH_NODE])):
            if node[onnx.NODE_TYPE][0] in PRODUCTS:
                node[onnx.NODE_INPUT] += [b""] * (_FIRST_INPUT - len(node[onnx.NODE_INPUT])) + [_POOL, _SPANS]
                node[onnx.NODE_ATTRIBUTE].append(onnx.attribute(b"adapted", number))
                parts[onnx.GRAPH_NODE][index], number = message_of(node), number + 1
        return onnx.with_graph(graph, parts)

    def feeds(self, spans: list[Span]) -> dict[str, Any]:
        rows = [(len(span.tokens), span.rows, span.adapter.offset if span.adapter else _NONE) for span in spans]
        return {_POOL.decode(): self._pool, _SPANS.decode(): np.array(rows, np.int64)}
