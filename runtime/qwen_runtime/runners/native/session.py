"""One forward pass of the native graph, over the mapped weights."""

import base64
import mmap
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.cache.base import Place
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format import contract
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.native.one_node import ADAPTER_POOL, ADAPTER_SPANS, as_one_node
from qwen_runtime.runners.native.store import NativeStore
from qwen_runtime.runners.session import Session
from qwen_runtime.runners.sight import sight_feeds

_NO_ADAPTER = -1


class NativeSession(Session):
    def __init__(self, metadata: Metadata, asked: Loading, store: NativeStore, weights: mmap.mmap) -> None:
        super().__init__(metadata, asked)
        self._store = store
        self._options.intra_op_num_threads = 1  # the library has threads of its own
        self._options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # none knows its operators
        settings = {"cache_type": store.cache_type, "threads": self.threads, "streamed": int(asked.streamed)}
        self._inputs = {contract.WEIGHTS: ort.OrtValue.ortvalue_from_numpy(np.frombuffer(weights, np.uint8))}
        if asked.adapter_pool is not None:
            self._inputs[ADAPTER_POOL] = ort.OrtValue.ortvalue_from_numpy(asked.adapter_pool)
        try:
            library.register(self._options, asked.exact, **settings)
            graph = base64.b64decode(metadata.native_graph)
            if asked.profile_prefix is None:  # a profile tells the nodes apart
                graph = as_one_node(graph, adapted=ADAPTER_POOL in self._inputs)
            self._session = ort.InferenceSession(graph, self._options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime {ort.__version__} cannot load the native graph: {error}") from error
        self.is_mtp_head = any(value.name == contract.HIDDEN for value in self._session.get_inputs())
        # The operators repack their weights in their first call.
        place = Place(0, [0], (0, 1) if store.state_count else None)
        self.run([Span(Kind.PROMPT, place, [0], 1, hidden=np.zeros((1, metadata.hidden_size), np.float32))])

    def run(self, spans: list[Span], outputs: list[str] | None = None) -> list[NDArray[Any]]:
        """Those outputs or all, over the spans end to end."""
        ids: list[int] = []
        table: list[int] = []
        rows = []
        for span in spans:
            rows.append((span.place.start, len(span.tokens), span.rows, len(table)))
            ids += span.tokens
            table += span.place.pages
        feeds = self._inputs | self._store.inputs_for(spans)
        feeds |= sight_feeds([span.sight for span in spans], [len(span.tokens) for span in spans])
        feeds[contract.INPUT_IDS] = np.array(ids, np.int64)
        feeds[contract.SPANS] = np.array(rows, np.int32)
        feeds[contract.PAGE_TABLE] = np.array(table, np.int32)
        if self._store.state_count:
            feeds[contract.STATE_TABLE] = np.array([span.place.states for span in spans], np.int32)
        if self.is_mtp_head:
            feeds[contract.HIDDEN] = np.concatenate([span.hidden for span in spans if span.hidden is not None])
        if ADAPTER_POOL in feeds:
            adapted = [
                (len(each.tokens), each.rows, each.adapter.offset if each.adapter else _NO_ADAPTER) for each in spans
            ]
            feeds[ADAPTER_SPANS] = np.array(adapted, np.int64)
        with self._running():
            results: list[NDArray[Any]] = self._session.run(outputs, feeds, self._run_options)
        return results
