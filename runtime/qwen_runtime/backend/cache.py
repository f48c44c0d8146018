"""The preallocated KV buffers, on any device."""

import mmap
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.format.contract import Metadata, past_names, present_names

# ONNX element type, and an integer type of the same width: numpy has no bfloat16.
_ELEMENTS = {"float32": (1, "uint32"), "float16": (10, "uint16"), "bfloat16": (16, "uint16")}


def cache_bytes(metadata: Metadata, slots: int, capacity: int) -> int:
    width = np.dtype(_ELEMENTS[metadata.cache_type][1]).itemsize
    return 2 * metadata.layers * slots * metadata.kv_heads * capacity * metadata.head_dim * width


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
        self._slot_bytes = cache_bytes(metadata, 1, capacity) // (2 * metadata.layers)
        self._filled = [0] * slots
        self._buffers: list[Any] = []
        kept = [min(length, capacity) for length in previous._filled[:slots]] if previous else []
        self._filled[: len(kept)] = kept
        for index in range(2 * metadata.layers):
            host = _untouched_zeros((slots, *self._slot_shape), storage)
            if previous is not None:
                old = previous._buffers[index].numpy()
                for slot, length in enumerate(kept):
                    host[slot, :, :length] = old[slot, :, :length]
            self._buffers.append(ort.OrtValue.ortvalue_from_numpy(host, device, 0))

    def bind(self, binding: Any, first_slot: int, rows: int) -> None:
        """Bind a run of slots as both past and present, so that a step copies nothing."""
        layers = self._metadata.layers
        for past, present, buffer in zip(past_names(layers), present_names(layers), self._buffers, strict=True):
            address = buffer.data_ptr() + first_slot * self._slot_bytes
            view = (self._device, 0, self._element, (rows, *self._slot_shape), address)
            binding.bind_input(past, *view)
            binding.bind_output(present, *view)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        for buffer in self._buffers:
            shared = buffer.numpy()  # a view, on the CPU
            shared[target, :, :length] = shared[source, :, :length]
        self._filled[target] = length

    def note_lengths(self, first_slot: int, lengths: list[int]) -> None:
        """Record how much of each slot is worth copying when the cache changes shape."""
        self._filled[first_slot : first_slot + len(lengths)] = lengths


def _untouched_zeros(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    # np.zeros asks for huge pages, which would make the whole capacity resident at the first token.
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
