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
from qwen_runtime.backend.cache import KVCache, StateBuffers, cache_bytes
from qwen_runtime.backend.machine import usable_memory
from qwen_runtime.backend.session_options import session_options
from qwen_runtime.errors import InputError, NoGpuError, QwenOnnxError
from qwen_runtime.format import contract

_MOST_CAPTURES = 128  # ONNX Runtime never frees one
_NO_CAPTURE = -1


class Session:
    """Owns the ONNX Runtime session and the cache. Not thread-safe: the engine runs one step at a time."""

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
        self.metadata, self.device = metadata, device
        self._memory_limit = memory_limit
        options = session_options(threads, profile_prefix, shares_cores)
        self.threads: int = options.intra_op_num_threads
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
        self.busy_seconds = 0.0  # spent inside ONNX Runtime
        self._cache: KVCache | None = None
        self.states = StateBuffers(metadata, states)
        self._bindings: dict[tuple[int, int, bool], _Binding] = {}
        self._captures = 0
        # A captured graph belongs to its thread, and stays after the thread ends. So one thread runs them all.
        self._replayer = ThreadPoolExecutor(1) if capture else None

    @property
    def cache_bytes(self) -> int:
        return cache_bytes(self.metadata, self._cache.slots, self._cache.capacity) if self._cache else 0

    @property
    def shape(self) -> tuple[int, int]:
        """The cache's slots, and the tokens that each can hold."""
        return (self._cache.slots, self._cache.capacity) if self._cache else (0, 0)

    def reserve(self, slots: int, capacity: int) -> None:
        """Give the cache this shape, keeping as much of what it holds as fits."""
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
            self._cache = KVCache(self.metadata, self.device, slots, capacity, self._cache)
        except Exception as error:  # ONNX Runtime raises types of its own
            raise InputError(
                f"a cache of {slots} x {capacity} tokens takes {size >> 20} MiB, which the {self.device} memory "
                "does not have; ask for fewer slots, a smaller context or fewer new tokens"
            ) from error
        self._bindings.clear()

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """From one slot to another, on the CPU."""
        assert self._cache is not None and self.device == "cpu"
        self._cache.copy_prefix(source, target, length)

    def forward(
        self,
        first_slot: int,
        tokens: Sequence[Sequence[int]],
        cached: Sequence[int],
        keep: int = 1,
        states: tuple[int, int] | None = None,
    ) -> NDArray[np.float32]:
        """Feed row i after the first cached[i] tokens of slot first_slot + i.

        A recurrent model takes one row, and the numbers of the states to read and to write.
        Returns logits [rows, keep, vocabulary], valid until the next call.
        """
        cache = self._cache
        rows, new = len(tokens), len(tokens[0])
        lengths = [count + new for count in cached]
        # CUDA's attention kernel clamps bad lengths without a word.
        if cache is None or max(lengths) > cache.capacity or first_slot + rows > cache.slots:
            raise QwenOnnxError(f"{max(lengths)} tokens in slot {first_slot + rows - 1} do not fit the cache")
        # A captured step replays fixed addresses and shapes, so its mask is as wide as the cache.
        may_capture = self._captures < _MOST_CAPTURES or (first_slot, rows, True) in self._bindings
        captured = self._replayer is not None and new == 1 and may_capture
        key = (first_slot, rows, captured)
        if key not in self._bindings:
            self._captures += captured
            self._bindings[key] = _Binding(self._session, self.device, self._captures if captured else _NO_CAPTURE)
            cache.bind(self._bindings[key].io, first_slot, rows)
        binding = self._bindings[key]
        if states is not None:
            self.states.bind(binding.io, *states)
        mask = np.zeros((rows, cache.capacity if captured else max(lengths)), np.int64)
        for row, length in enumerate(lengths):
            mask[row, :length] = 1
        binding.feed(contract.INPUT_IDS, np.array(tokens, np.int64), self.device)
        binding.feed(contract.ATTENTION_MASK, mask, self.device)
        cache.note_lengths(first_slot, lengths)
        shape = (rows, keep, self.metadata.output_size)
        logits, seconds = self._replayer.submit(binding.run, shape).result() if self._replayer else binding.run(shape)
        self.busy_seconds += seconds
        return logits

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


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
            self._values[name] = ort.OrtValue.ortvalue_from_numpy(array, device, 0)
            self.io.bind_ortvalue_input(name, self._values[name])
            self._shapes[name] = array.shape

    def run(self, shape: tuple[int, int, int]) -> tuple[NDArray[np.float32], float]:
        name = contract.LOGITS
        if self._shapes.get(name) != shape:
            self._values[name] = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, self._device, 0)
            self.io.bind_ortvalue_output(name, self._values[name])
            self._shapes[name] = shape
            self.feed(contract.LOGITS_TO_KEEP, np.array(shape[1], np.int64), "cpu")  # read by Slice, on the host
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
