"""The memory of the native kernels: one array of pages and one of recurrent states, taken as they are first used."""

import hashlib
import mmap
from typing import Any

import numpy as np
import onnxruntime as ort

from qwen_runtime.cache.budget import Budget
from qwen_runtime.cache.store import Bytes, SavingStore
from qwen_runtime.format import contract
from qwen_runtime.format.contract import PAGE_TOKENS, Metadata
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.native import library
from qwen_runtime.system.memory import LazyRows, hash_mapped

# Guesses wait in a tail after a state, which begins with their count: runtime/native/core/delta_net.h.
TAIL_ROOM, _TAIL_HEADER = 8, 16  # tokens, and floats
_ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}


def page_bytes(metadata: Metadata, cache_type: str) -> int:
    """runtime/native/core/cache.h draws the layout."""
    tile = 2 * PAGE_TOKENS * metadata.head_dim * _ELEMENT_BYTES[cache_type]
    grids = 2 * (4 * PAGE_TOKENS + 2 * metadata.head_dim) if cache_type == "int8" else 0
    return len(metadata.attention_layers) * metadata.kv_heads * (tile + grids)


def state_bytes(metadata: Metadata) -> int:
    if not metadata.recurrent_layers:
        return 0
    heads, _, value_dim = metadata.recurrent_shape
    width = metadata.conv_shape[0] + heads * (value_dim + 2)
    return 4 * (metadata.state_floats + _TAIL_HEADER + len(metadata.recurrent_layers) * TAIL_ROOM * width)


class NativeStore(SavingStore):
    def __init__(self, metadata: Metadata, cache_type: str, budget: Budget, weights: mmap.mmap) -> None:
        sizes = state_bytes(metadata), PAGE_TOKENS, page_bytes(metadata, cache_type)
        super().__init__(cache_type, budget, *sizes, metadata.max_positions)
        self._metadata, self._weights = metadata, weights
        self._pages = LazyRows(self.page_count, self.page_bytes)
        self._states = LazyRows(1 + self.state_count, self.state_bytes)
        self._floats = self._states.rows.view(np.float32)
        # These share the arrays' memory.
        self._inputs = {contract.CACHE: ort.OrtValue.ortvalue_from_numpy(self._pages.rows)}
        if self.state_count:
            self._inputs[contract.STATES] = ort.OrtValue.ortvalue_from_numpy(self._floats)

    def inputs_for(self, spans: list[Span]) -> dict[str, Any]:
        """The graph's inputs that it writes in place, made ready for a step."""
        for span in spans:
            self._pages.reach(max(span.place.pages))
            if span.place.states:
                self._states.reach(max(span.place.states))
                guesses = span.rows - 1 if span.kind is Kind.GUESSES else 0
                self._floats[span.place.states[1], self._metadata.state_floats] = guesses
        return self._inputs

    def undo_guesses(self, state: int, count: int) -> bool:
        self._floats[state, self._metadata.state_floats] -= count
        return True

    def copy(self, source: int, target: int, tokens: int) -> None:
        self.write_page(target, self.read_page(source))

    def identity(self) -> str:
        """The weights count by their bytes, whatever their file says of them."""
        metadata, kernels = self._metadata, hashlib.sha256(library.path().read_bytes()).hexdigest()
        tower = f"{metadata.native_tower_graph} {ort.__version__}" if metadata.vision else ""  # part of it is stock
        arithmetic = f"{metadata.native_graph} {tower} {kernels} {library.instruction_set()}"
        return f"{hash_mapped(self._weights)} {arithmetic} {self.cache_type} {self.page_bytes} {self.state_bytes}"

    def read_page(self, number: int) -> Bytes:
        return self._pages.reach(number)

    def write_page(self, number: int, content: Bytes) -> None:
        self._pages.reach(number)[:] = content

    def read_state(self, number: int) -> Bytes:
        return self._states.reach(number)

    def write_state(self, number: int, content: Bytes) -> None:
        self._states.reach(number)[:] = content
