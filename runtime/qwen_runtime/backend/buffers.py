"""The preallocated memory of keys, values and recurrent states."""

import math
import mmap
import sys
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.backend.lazy_rows import LazyRows
from qwen_runtime.format.contract import Metadata, past_names, present_names

# ONNX element type, and an integer type of the same width: numpy has no bfloat16.
_ELEMENTS = {"float32": (1, "uint32"), "float16": (10, "uint16"), "bfloat16": (16, "uint16")}


def cache_bytes(metadata: Metadata, slots: int, capacity: int) -> int:
    width = np.dtype(_ELEMENTS[metadata.cache_type][1]).itemsize
    return 2 * len(metadata.attention_layers) * slots * metadata.kv_heads * capacity * metadata.head_dim * width


class KVCache:
    """One [kv_heads, capacity, head_dim] buffer per slot, layer and key or value.

    Slots are adjacent in memory, so any run of them is a batch.
    """

    def __init__(
        self, metadata: Metadata, device: str, slots: int, capacity: int, previous: "KVCache | None" = None
    ) -> None:
        self.slots, self.capacity = slots, capacity
        self._metadata, self._device = metadata, device
        self._element, storage = _ELEMENTS[metadata.cache_type]
        self._slot_shape = (metadata.kv_heads, capacity, metadata.head_dim)
        self._slot_bytes = cache_bytes(metadata, 1, capacity) // (2 * len(metadata.attention_layers))
        self.filled = [0] * slots  # how much of each is worth copying when the shape changes
        self._buffers: list[Any] = []
        kept = [min(length, capacity) for length in previous.filled[:slots]] if previous else []
        self.filled[: len(kept)] = kept
        for index in range(2 * len(metadata.attention_layers)):
            host = _untouched_zeros((slots, *self._slot_shape), storage)
            if previous is not None:
                old = previous._buffers[index].numpy()
                for slot, length in enumerate(kept):
                    host[slot, :, :length] = old[slot, :, :length]
            self._buffers.append(ort.OrtValue.ortvalue_from_numpy(host, device, 0))

    def bind(self, binding: Any, first_slot: int, rows: int) -> None:
        """Bind a run of slots as both past and present, so that a step copies nothing."""
        for (past, present), buffer in zip(_names(self._metadata, recurrent=False), self._buffers, strict=True):
            address = buffer.data_ptr() + first_slot * self._slot_bytes
            view = (self._device, 0, self._element, (rows, *self._slot_shape), address)
            binding.bind_input(past, *view)
            binding.bind_output(present, *view)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for buffer in self._buffers:
            shared = buffer.numpy()  # a view, on the CPU
            shared[target, :, :length] = shared[source, :, :length]
        self.filled[target] = length


class StateBuffers:
    """Whole recurrent states, on the CPU. The first is blank."""

    def __init__(self, metadata: Metadata, count: int) -> None:
        self._rows = LazyRows(1 + count, 4 * metadata.state_floats)
        self._names = _names(metadata, recurrent=True)
        self._shapes = [[1, *metadata.conv_shape], [1, *metadata.recurrent_shape]] * len(metadata.recurrent_layers)

    def bind(self, binding: Any, source: int, target: int) -> None:
        offset = 0
        for (past, present), shape in zip(self._names, self._shapes, strict=True):
            binding.bind_input(past, "cpu", 0, np.float32, shape, self._rows.reach(source).ctypes.data + offset)
            binding.bind_output(present, "cpu", 0, np.float32, shape, self._rows.reach(target).ctypes.data + offset)
            offset += 4 * math.prod(shape)


def _names(metadata: Metadata, recurrent: bool) -> list[tuple[str, str]]:
    """Each past and its present, for the layers of one kind."""
    layers, states = metadata.layers, metadata.recurrent_layers
    pairs = zip(past_names(layers, states), present_names(layers, states), strict=True)
    return [pair for index, pair in enumerate(pairs) if (index // 2 in states) == recurrent]


# So that a forked child has its own. Windows has no fork, and would count the memory twice against its commit limit.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


def _untouched_zeros(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    # np.zeros asks for huge pages, which would make the whole capacity resident at the first token.
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, access=_PRIVATE), dtype).reshape(shape)
