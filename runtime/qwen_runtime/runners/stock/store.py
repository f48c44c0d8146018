"""The memory of the stock kernels, which is bound as both the past and the present, so that a step copies nothing."""

import math
from typing import Any

import numpy as np
import onnxruntime as ort

from qwen_runtime.cache.budget import Budget
from qwen_runtime.cache.store import SlotStore
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, past_names, present_names
from qwen_runtime.runners import cuda
from qwen_runtime.system.memory import LazyRows, untouched_zeros

# ONNX element type, and an integer type of the same width: numpy has no bfloat16.
_ELEMENTS = {"float32": (1, "uint32"), "float16": (10, "uint16"), "bfloat16": (16, "uint16")}
_ROW_TILE = 4  # quantized kernels take rows in groups, and sum a leftover row in another order


def cache_bytes(metadata: Metadata, slots: int, capacity: int) -> int:
    width = np.dtype(_ELEMENTS[metadata.cache_type][1]).itemsize
    return 2 * len(metadata.attention_layers) * slots * metadata.kv_heads * capacity * metadata.head_dim * width


class StockStore(SlotStore):
    """Each layer's keys, and its values, are [slots, kv_heads, capacity, head_dim]. Any run of slots is a batch."""

    def __init__(self, metadata: Metadata, budget: Budget, device: str) -> None:
        self._metadata, self._device = metadata, device
        context_bytes = cache_bytes(metadata, 1, budget.context or 0)
        super().__init__(metadata.stock_cache_type, budget, 4 * metadata.state_floats, context_bytes)
        self.context, self.can_copy = budget.context or metadata.max_positions, device == "cpu"
        self.filled: list[int] = []  # how much of each slot is worth copying when the shape changes
        self.version = 0  # of its buffers; a binding to earlier ones is void
        self._buffers: list[Any] = []
        self._states = LazyRows(1 + self.state_count, self.state_bytes)
        self._cache_names, self._state_names = _names(metadata, recurrent=False), _names(metadata, recurrent=True)

    def memory_bytes(self) -> int:
        return cuda.free_bytes() if self._device == "cuda" else super().memory_bytes()

    def reserve(self, slots: int, capacity: int) -> None:
        if (slots, capacity) == self.shape:
            return
        size = cache_bytes(self._metadata, slots, capacity)
        words = f"a cache of {slots} x {capacity} tokens takes {size:,} bytes"
        remedy = "ask for fewer slots, a smaller context, fewer new tokens or more cache bytes"
        if size > self._room:
            raise InputError(f"{words} and there is room for {self._room:,}; {remedy}")
        filled = [min(length, capacity) for length in (self.filled + [0] * slots)[:slots]]
        try:
            buffers = [self._grown(index, filled, capacity) for index in range(len(self._cache_names))]
        except Exception as error:  # ONNX Runtime raises types of its own
            raise InputError(f"{words}, which the {self._device} memory does not have; {remedy}") from error
        self.version, self._buffers, self.filled, self.shape = self.version + 1, buffers, filled, (slots, capacity)

    def resumable(self, found: int, prompt_tokens: int) -> int:
        """A quantized model turns any rounding difference from a cold run into another answer for the same seed.

        So never resume with one token, which takes another attention kernel, and if possible on a row tile's edge.
        """
        length = max(0, min(found, prompt_tokens - 2))
        return length if self.state_count else length // _ROW_TILE * _ROW_TILE

    def copy(self, source: int, target: int, tokens: int) -> None:
        for buffer in self._buffers:
            shared = buffer.numpy()  # a view, on the CPU
            shared[target, :, :tokens] = shared[source, :, :tokens]
        self.filled[target] = tokens

    def trim(self, slot: int, length: int) -> None:
        self.filled[slot] = length

    def bind_slots(self, binding: Any, slots: range) -> None:
        element, storage = _ELEMENTS[self._metadata.cache_type]
        shape = (self._metadata.kv_heads, self.shape[1], self._metadata.head_dim)
        for (past, present), buffer in zip(self._cache_names, self._buffers, strict=True):
            address = buffer.data_ptr() + slots.start * math.prod(shape) * np.dtype(storage).itemsize
            binding.bind_input(past, self._device, 0, element, (len(slots), *shape), address)
            binding.bind_output(present, self._device, 0, element, (len(slots), *shape), address)

    def bind_states(self, binding: Any, source: int, target: int) -> None:
        read, written = (self._states.reach(number).ctypes.data for number in (source, target))
        shapes = [self._metadata.conv_shape, self._metadata.recurrent_shape] * len(self._metadata.recurrent_layers)
        offset = 0
        for (past, present), shape in zip(self._state_names, shapes, strict=True):
            binding.bind_input(past, "cpu", 0, np.float32, [1, *shape], read + offset)
            binding.bind_output(present, "cpu", 0, np.float32, [1, *shape], written + offset)
            offset += 4 * math.prod(shape)

    @property
    def _key_value_bytes(self) -> int:
        return cache_bytes(self._metadata, *self.shape)

    def _grown(self, index: int, filled: list[int], capacity: int) -> Any:
        shape = (len(filled), self._metadata.kv_heads, capacity, self._metadata.head_dim)
        host = untouched_zeros(shape, _ELEMENTS[self._metadata.cache_type][1])
        if any(filled):
            old = self._buffers[index].numpy()
            for slot, length in enumerate(filled[: len(old)]):
                host[slot, :, :length] = old[slot, :, :length]
        return ort.OrtValue.ortvalue_from_numpy(host, self._device, 0)


def _names(metadata: Metadata, recurrent: bool) -> list[tuple[str, str]]:
    """Each past and its present, for the layers of one kind."""
    layers, states = metadata.layers, metadata.recurrent_layers
    pairs = zip(past_names(layers, states), present_names(layers, states), strict=True)
    return [pair for index, pair in enumerate(pairs) if (index // 2 in states) == recurrent]
