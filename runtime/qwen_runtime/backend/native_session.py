"""One forward pass of the native graph, over the mapped weights and a pool of pages."""

import base64
import mmap
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import xxhash
from numpy.typing import NDArray

from qwen_runtime.backend import library
from qwen_runtime.backend.base import ExtraInputs, Kind, Span
from qwen_runtime.backend.lazy_rows import LazyRows
from qwen_runtime.backend.one_node import as_one_node
from qwen_runtime.backend.session import Session
from qwen_runtime.backend.sight import sight_feeds
from qwen_runtime.cache.base import Place
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format import contract
from qwen_runtime.format.contract import PAGE_TOKENS, Metadata
from qwen_runtime.format.modelfile import map_file, weights_path

SpanRow = tuple[int, int, int, int]  # start, tokens, rows of logits, and where its pages begin in the table

_ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
_HASHED_BYTES = 2**24  # at a time
_TAIL_HEADER, TAIL_ROOM = 16, 8  # floats and tokens: runtime/native/core/delta_net.h


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_bytes(metadata: Metadata, cache_type: str) -> int:
    """runtime/native/core/cache.h draws the layout."""
    tile = 2 * PAGE_TOKENS * metadata.head_dim * _ELEMENT_BYTES[cache_type]
    grids = 2 * (4 * PAGE_TOKENS + 2 * metadata.head_dim) if cache_type == "int8" else 0
    return len(metadata.attention_layers) * metadata.kv_heads * (tile + grids)


def state_bytes(metadata: Metadata) -> int:
    """Of one recurrent state, with its tail."""
    if not metadata.recurrent_layers:
        return 0
    heads, _, value_dim = metadata.recurrent_shape
    width = metadata.conv_shape[0] + heads * (value_dim + 2)
    return 4 * (metadata.state_floats + _TAIL_HEADER + len(metadata.recurrent_layers) * TAIL_ROOM * width)


class NativeSession(Session):
    """`exact` keeps activations from being rounded, at three times the work.

    `streamed` repacks a layer's experts at each use, so that a mixture of any size fits in memory.
    `tails` lets a recurrent state drop wrong guesses, and makes it larger.
    """

    page_tokens = PAGE_TOKENS

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        cache_type: str,
        pages: int,
        *,
        states: int = 1,
        threads: int | None = None,
        exact: bool = False,
        streamed: bool = False,
        shares_cores: bool = False,
        profile_prefix: Path | None = None,
        tails: bool = True,
        extras: Sequence[ExtraInputs] = (),
    ) -> None:
        super().__init__(metadata, cache_type, states, threads, profile_prefix)
        self._extras, self._state_bytes = extras, state_bytes(metadata) if tails else self._state_bytes
        options = self._session_options(shares_cores)
        options.intra_op_num_threads = 1  # the library has threads of its own
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # none knows these operators
        entries = {"cache_type": cache_type, "instruction_set": library.instruction_set(), "exact": str(int(exact))}
        entries["threads"] = str(self.threads)
        for key, value in (entries | {"weights_are_mapped": "1", "streamed": str(int(streamed))}).items():
            options.add_session_config_entry(contract.KEY_PREFIX + key, value)
        try:
            options.register_custom_ops_library(str(library.path()))
            graph = base64.b64decode(metadata.native_graph)
            for extra in extras:
                graph = extra.added_to(graph)
            if profile_prefix is None:  # a profile tells the nodes apart
                graph = as_one_node(graph)
            self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime {ort.__version__} cannot load the native graph: {error}") from error
        self._pages = LazyRows(pages, page_bytes(metadata, cache_type))
        self._states = LazyRows(1 + states, self._state_bytes)
        self.page_count, self.pool, self.states = pages, self._pages.rows, self._states.rows.view(np.float32)
        if metadata.recurrent_layers and tails:
            self.tail_counts = self.states[:, metadata.state_floats]
        self.gives_hidden = any(output.name == contract.NEXT_HIDDEN for output in self._session.get_outputs())
        self._weights = map_file(weights_path(path, metadata))
        # These share their arrays' memory.
        self._feeds: dict[str, Any] = {
            contract.WEIGHTS: ort.OrtValue.ortvalue_from_numpy(np.frombuffer(self._weights, np.uint8)),
            contract.CACHE: ort.OrtValue.ortvalue_from_numpy(self.pool),
        }
        if metadata.recurrent_layers:
            self._feeds[contract.STATES] = ort.OrtValue.ortvalue_from_numpy(self.states)
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4
        self.run([0], [(0, 1, 1, 0)], [0], [(0, 1)])  # the operators repack their weights in their first call

    def run(
        self,
        ids: Sequence[int],
        spans: Sequence[SpanRow],
        page_table: Sequence[int],
        state_table: Sequence[tuple[int, int]] = (),
        outputs: list[str] | None = None,
        whole_spans: list[Span] | None = None,
    ) -> list[NDArray[Any]]:
        """Extra inputs come from `whole_spans`, and without those are blank."""
        self._pages.reach(max(page_table, default=0))
        self._states.reach(max(map(max, state_table), default=0))
        sights = [span.sight for span in whole_spans or ()]
        feeds = self._feeds | sight_feeds(sights, [count for _, count, _, _ in spans])
        for extra in self._extras:
            blank = (Span(Kind.PROMPT, Place(start, []), [0] * count, rows) for start, count, rows, _ in spans)
            feeds |= extra.feeds(whole_spans or list(blank))
        feeds[contract.INPUT_IDS] = np.array(ids, np.int64)
        feeds[contract.SPANS] = np.array(spans, np.int32)
        feeds[contract.PAGE_TABLE] = np.array(page_table, np.int32)
        if self.metadata.recurrent_layers:
            feeds[contract.STATE_TABLE] = np.array(state_table, np.int32)
        started = time.perf_counter()
        try:
            results: list[NDArray[Any]] = self._session.run(outputs, feeds, self._options)
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime failed: {error}") from error
        self.busy_seconds += time.perf_counter() - started
        return results

    def copy_page(self, source: int, target: int) -> None:
        self.page(target)[:] = self.page(source)

    def page(self, number: int) -> NDArray[np.uint8]:
        return self._pages.reach(number)

    def state(self, number: int) -> NDArray[np.uint8]:
        return self._states.reach(number)

    def hash_weights(self) -> str:
        """Of the bytes that it runs on, whatever their file says of them."""
        digest, size = xxhash.xxh3_128(), len(self._weights)
        for start in range(0, size, _HASHED_BYTES):
            digest.update(memoryview(self._weights)[start : start + _HASHED_BYTES])
            if sys.platform != "win32":  # or the whole file would stay resident
                self._weights.madvise(mmap.MADV_DONTNEED, start, min(_HASHED_BYTES, size - start))
        return digest.hexdigest()

    @property
    def _key_value_bytes(self) -> int:
        return self.pool.nbytes
