"""One forward pass of the graph over the KV cache, on CPU or CUDA."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.backend import cuda
from qwen_runtime.backend.buffers import KVCache, StateBuffers, cache_bytes
from qwen_runtime.backend.machine import usable_memory
from qwen_runtime.backend.session import Session
from qwen_runtime.backend.sight import Sight, sight_feeds
from qwen_runtime.errors import InputError, NoGpuError, QwenOnnxError
from qwen_runtime.format import contract

_MOST_CAPTURES = 128  # ONNX Runtime never frees one
_NO_CAPTURE = -1
_ROW_TILE = 4  # quantized kernels take rows in groups, and sum a leftover row in another order


class StockSession(Session):
    def __init__(
        self,
        path: Path,
        metadata: contract.Metadata,
        *,
        device: str = "cpu",
        threads: int | None = None,
        capture: bool = False,
        profile_prefix: Path | None = None,
        memory_limit: int | None = None,
        states: int = 4,
        streamed: bool = False,
        shares_cores: bool = False,
    ) -> None:
        super().__init__(metadata, metadata.stock_cache_type, states, threads, profile_prefix)
        self.device, self.can_copy, self.max_capacity = device, device == "cpu", metadata.max_positions
        self.maps_weights = device == "cpu" and bool(metadata.data_file)
        self._memory_limit = memory_limit
        options = self._session_options(shares_cores)
        if metadata.graph == "portable":  # dequantize once, at load, and not at every step
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if streamed:  # the weights stay mapped, and are not copied
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._linked_weights = _follow_link(path, metadata, options)
        providers = _providers(path, metadata, device, capture)
        if device == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = ort.InferenceSession(str(path), options, providers, enable_fallback=0)
        except Exception as error:
            if re.search(r"CUDA failure (35|100)\b", str(error)):  # no driver; no device
                raise NoGpuError(cuda.NO_GPU) from error
            raise QwenOnnxError(
                f"{path}: ONNX Runtime {ort.__version__} cannot load it on {device}: {error}"
            ) from error
        if device == "cuda":
            cuda.check_on_gpu(self._session)
        self._cache: KVCache | None = None
        self.states = StateBuffers(metadata, states)
        self._bindings: dict[tuple[int, int, bool], _Binding] = {}
        self._captures = 0
        # A captured graph belongs to its thread, and stays after the thread ends. So one thread runs them all.
        self._replayer = ThreadPoolExecutor(1) if capture else None

    @property
    def _key_value_bytes(self) -> int:
        return cache_bytes(self.metadata, *self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return (self._cache.slots, self._cache.capacity) if self._cache else (0, 0)

    def reserve(self, slots: int, capacity: int) -> None:
        if (slots, capacity) == self.shape:
            return
        size = cache_bytes(self.metadata, slots, capacity)
        limit = self._memory_limit or (usable_memory() if self.device == "cpu" else size)
        if size > limit:
            raise InputError(
                f"a cache of {slots} x {capacity} tokens takes {size >> 20} MiB and this process may use "
                f"{limit >> 20} MiB; ask for fewer slots, a smaller context or fewer new tokens"
            )
        try:
            cache = KVCache(self.metadata, self.device, slots, capacity, self._cache)
        except Exception as error:  # ONNX Runtime raises types of its own
            raise InputError(
                f"a cache of {slots} x {capacity} tokens takes {size >> 20} MiB, which the {self.device} memory "
                "does not have; ask for fewer slots, a smaller context or fewer new tokens"
            ) from error
        self._bindings.clear()
        self._cache = cache

    def resumable(self, found: int, prompt_tokens: int) -> int:
        """A quantized model turns any rounding difference from a cold run into another answer for the same seed.

        So never resume with one token, which takes another attention kernel, and if possible on a row tile's edge.
        """
        length = max(0, min(found, prompt_tokens - 2))
        return length if self.metadata.recurrent_layers else length // _ROW_TILE * _ROW_TILE

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        assert self._cache is not None and self.device == "cpu"
        self._cache.copy_prefix(source, target, length)

    def trim(self, slot: int, length: int) -> None:
        assert self._cache is not None
        self._cache.filled[slot] = length

    def forward(
        self,
        first_slot: int,
        tokens: Sequence[Sequence[int]],
        cached: Sequence[int],
        keep: int = 1,
        states: tuple[int, int] | None = None,
        sights: Sequence[Sight | None] = (),
    ) -> NDArray[np.float32]:
        """Feed row i after the first cached[i] tokens of slot first_slot + i. An empty row is idle, and gets a filler.

        A recurrent model takes one row, and the numbers of the states to read and to write.
        Returns logits [rows, keep, vocabulary], valid until the next call.
        """
        cache = self._cache
        rows, new = len(tokens), len(tokens[0])
        assert cache is not None
        slots = range(first_slot, first_slot + rows)
        ends = {slot: start + new for slot, row, start in zip(slots, tokens, cached, strict=True) if row}
        lengths = [ends.get(slot) or min(cache.filled[slot] + 1, cache.capacity) for slot in slots]
        # CUDA's attention kernel clamps bad lengths without a word.
        if max(lengths) > cache.capacity or first_slot + rows > cache.slots:
            raise QwenOnnxError(f"{max(lengths)} tokens in slot {first_slot + rows - 1} do not fit the cache")
        # A captured step replays fixed addresses and shapes, so its mask is as wide as the cache.
        may_capture = self._captures < _MOST_CAPTURES or (first_slot, rows, True) in self._bindings
        captured = self._replayer is not None and new == 1 and may_capture
        key = (first_slot, rows, captured)
        seen = sight_feeds(sights, [new] * rows)
        if seen or (binding := self._bindings.get(key)) is None:
            if captured:
                self._captures += 1
            binding = _Binding(self._session, self.device, self._captures if captured else _NO_CAPTURE)
            cache.bind(binding.io, first_slot, rows)
            for name, array in seen.items():
                binding.feed(name, array, self.device)
            if not seen:  # an input cannot be unbound, to get its default back
                self._bindings[key] = binding
        if states is not None:
            self.states.bind(binding.io, *states)
        mask = np.zeros((rows, cache.capacity if captured else max(lengths)), np.int64)
        for row, length in enumerate(lengths):
            mask[row, :length] = 1
        binding.feed(contract.INPUT_IDS, np.array([row or [0] for row in tokens], np.int64), self.device)
        binding.feed(contract.ATTENTION_MASK, mask, self.device)
        for slot, end in ends.items():
            cache.filled[slot] = end
        shape = (rows, keep, self.metadata.output_size)
        logits, seconds = self._replayer.submit(binding.run, shape).result() if self._replayer else binding.run(shape)
        self.busy_seconds += seconds
        return logits


class _Binding:
    """A step's inputs and logits. Each stays at its address for as long as its shape holds."""

    def __init__(self, session: Any, device: str, graph_id: int) -> None:
        self.io = session.io_binding()
        self._session, self._device = session, device
        self._values: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def feed(self, name: str, array: NDArray[np.int64], device: str) -> None:
        if self._shapes.get(name) == array.shape:
            self._values[name].update_inplace(array)
        else:
            self._shapes.pop(name, None)  # in case this is interrupted
            self._values[name] = ort.OrtValue.ortvalue_from_numpy(array, device, 0)
            self.io.bind_ortvalue_input(name, self._values[name])
            self._shapes[name] = array.shape

    def run(self, shape: tuple[int, int, int]) -> tuple[NDArray[np.float32], float]:
        name = contract.LOGITS
        if self._shapes.get(name) != shape:
            self._shapes.pop(name, None)
            self._values[name] = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, self._device, 0)
            self.io.bind_ortvalue_output(name, self._values[name])
            self.feed(contract.LOGITS_TO_KEEP, np.array(shape[1], np.int64), "cpu")  # read by Slice, on the host
            self._shapes[name] = shape
        started = time.perf_counter()
        try:
            self._session.run_with_iobinding(self.io, self._options)
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime failed: {error}") from error
        seconds = time.perf_counter() - started
        return self._values[name].numpy(), seconds


def _follow_link(path: Path, metadata: contract.Metadata, options: Any) -> NDArray[np.uint8] | None:
    """ONNX Runtime will not follow a link from the model's folder to weights elsewhere, so hand it the bytes."""
    data = path.parent / metadata.data_file
    if not metadata.data_file or not data.is_symlink() or data.resolve().parent == path.resolve().parent:
        return None
    weights = np.memmap(data, np.uint8, "r")
    options.add_external_initializers_from_files_in_memory([metadata.data_file], [weights], [len(weights)])
    return weights


def _providers(path: Path, metadata: contract.Metadata, device: str, capture: bool) -> list[Any]:
    if device == "cpu":
        if metadata.cache_type == "bfloat16":
            raise InputError(f"{path}: a bf16 graph runs only on CUDA; export it again with --device cpu")
        return ["CPUExecutionProvider"]
    if device != "cuda":
        raise InputError(f"device must be cpu or cuda, not {device!r}")
    if metadata.device != "cuda":
        raise InputError(f"{path}: this graph is for the CPU; export it again with --device cuda")
    return [cuda.provider(metadata.cache_type, capture)]
