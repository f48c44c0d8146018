"""A GPU's pages and recurrent states: one buffer for each layer's keys, values or kind of state."""

import base64
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from qwen_runtime.cache.store import PageStore
from qwen_runtime.errors import InputError
from qwen_runtime.format import gpu
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.gpu.providers import PROVIDERS
from qwen_runtime.runners.gpu.thread import free_on_gpu_thread, on_gpu_thread
from qwen_runtime.runners.loading import Loading

DEFAULT_BYTES = 2**30  # where the provider cannot tell how much memory there is
PROBE_STATES = 4


class GpuStore(PageStore):
    """Past those that the cache hands out, it has a spare page and a spare state, for the fillers of a batch."""

    @on_gpu_thread
    def __init__(self, metadata: Metadata, asked: Loading, own_weight_bytes: int) -> None:
        free_on_gpu_thread(self)
        self._device, self._provider = str(asked.device), PROVIDERS[str(asked.device)]
        free, tokens = self._provider.free_bytes, self._provider.page_tokens
        self._memory = free() if free else super().memory_bytes()
        # Its own weights are in already. Those of a drafter or of other models may be yet to come.
        spare = max(self._memory - (asked.weight_bytes - own_weight_bytes), self._memory // 8)
        budget = replace(asked.budget, default=min(spare, self._memory) // 2 if free else DEFAULT_BYTES)
        page_bytes = 4 * len(metadata.attention_layers) * tokens * metadata.kv_heads * metadata.head_dim
        super().__init__("fp16", budget, 4 * metadata.state_floats, tokens, page_bytes, metadata.max_positions)
        self.spare_page = max(self.page_count, self.pages_for(gpu.PROBE_START + gpu.PROBE_ENDING) + 1)
        self.spare_state = 1 + max(self.state_count, PROBE_STATES)
        try:
            self._pages = self._zeros(
                [name for layer in metadata.attention_layers for name in gpu.pool_names(layer, recurrent=False)],
                np.zeros((self.spare_page + 1, tokens, metadata.kv_heads, metadata.head_dim), np.float16),
            )
            self._pools = self._pages | self._states(metadata)
        except Exception as error:  # ONNX Runtime raises types of its own
            raise InputError(
                f"the GPU has no room for a cache of {self.size:,} bytes; give fewer cache bytes"
            ) from error
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._provider.attach(options, self._provider.settings, False)
        self._copier = ort.InferenceSession(base64.b64decode(metadata.gpu_copy_graph), options, enable_fallback=0)

    def memory_bytes(self) -> int:
        return self._memory

    def bind(self, binding: Any) -> None:
        """As both input and output, so that a step writes in place."""
        for name, pool in self._pools.items():
            binding.bind_ortvalue_input(name, pool)
            binding.bind_ortvalue_output(gpu.written(name), pool)

    @on_gpu_thread
    def copy(self, source: int, target: int, tokens: int) -> None:
        binding = self._copier.io_binding()
        binding.bind_cpu_input(gpu.SOURCE, np.array([source], np.int32))
        binding.bind_cpu_input(gpu.TARGET, np.array([[target]], np.int64))
        for pool in self._pages.values():
            binding.bind_ortvalue_input(gpu.POOL, pool)
            binding.bind_ortvalue_output(gpu.written(gpu.POOL), pool)
            self._copier.run_with_iobinding(binding)

    def _states(self, metadata: Metadata) -> dict[str, Any]:
        if not metadata.recurrent_layers:
            return {}
        convs, states = zip(*(gpu.pool_names(layer, True) for layer in metadata.recurrent_layers), strict=True)
        count, (heads, key_dim, value_dim) = self.spare_state + 1, metadata.recurrent_shape
        pools = self._zeros(list(convs), np.zeros((count, *metadata.conv_shape), np.float32))
        return pools | self._zeros(list(states), np.zeros((count, heads, value_dim, key_dim), np.float32))

    def _zeros(self, names: list[str], zeros: Any) -> dict[str, Any]:
        """New memory may hold anything, and a NaN spoils even what is masked. The host fills the first alone."""
        pools = [ort.OrtValue.ortvalue_from_shape_and_type(zeros.shape, zeros.dtype, self._device) for _ in names]
        for pool in pools:
            pool.update_inplace(zeros if pool is pools[0] else pools[0])
        return dict(zip(names, pools, strict=True))
