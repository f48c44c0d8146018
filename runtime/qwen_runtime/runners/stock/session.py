"""One forward pass of the graph over the KV cache, on CPU or CUDA."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.errors import InputError, NoGpuError, QwenOnnxError
from qwen_runtime.format import contract
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.session import Session
from qwen_runtime.runners.sight import Sight, sight_feeds
from qwen_runtime.runners.stock import cuda
from qwen_runtime.runners.stock.store import StockStore

_MOST_CAPTURES = 128  # ONNX Runtime never frees one
_NO_CAPTURE = -1


class StockSession(Session):
    def __init__(self, path: Path, metadata: contract.Metadata, asked: Loading, store: StockStore) -> None:
        super().__init__(metadata, asked)
        device, options = asked.device or "cpu", self._options
        self._device, self._store, self._width = device, store, metadata.output_size
        self.maps_weights = device == "cpu" and bool(metadata.data_file)
        if metadata.graph == "portable":  # dequantize once, at load, and not at every step
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if asked.streamed:  # the weights stay mapped, and are not copied
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._linked_weights = _follow_link(path, metadata, options)
        providers = _providers(path, metadata, device, asked.cuda_graph)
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
        self._bindings: dict[tuple[int, int, bool], _Binding] = {}
        self._bound_version = self._captures = 0
        # A captured graph belongs to its thread, and stays after the thread ends. So one thread runs them all.
        self._replayer = ThreadPoolExecutor(1) if asked.cuda_graph and device == "cuda" else None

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
        store, (slot_count, capacity) = self._store, self._store.shape
        rows, new = len(tokens), len(tokens[0])
        if self._bound_version != store.version:
            self._bindings, self._bound_version = {}, store.version
        slots = range(first_slot, first_slot + rows)
        ends = {slot: start + new for slot, row, start in zip(slots, tokens, cached, strict=True) if row}
        lengths = [ends.get(slot) or min(store.filled[slot] + 1, capacity) for slot in slots]
        # CUDA's attention kernel clamps bad lengths without a word.
        if max(lengths) > capacity or first_slot + rows > slot_count:
            raise QwenOnnxError(f"{max(lengths)} tokens in slot {first_slot + rows - 1} do not fit the cache")
        # A captured step replays fixed addresses and shapes, so its mask is as wide as the cache.
        may_capture = self._captures < _MOST_CAPTURES or (first_slot, rows, True) in self._bindings
        captured = self._replayer is not None and new == 1 and may_capture
        key = (first_slot, rows, captured)
        seen = sight_feeds(sights, [new] * rows)
        if seen or (binding := self._bindings.get(key)) is None:
            if captured:
                self._captures += 1
            binding = _Binding(self._session, self._device, self._captures if captured else _NO_CAPTURE)
            store.bind_slots(binding.io, slots)
            for name, array in seen.items():
                binding.feed(name, array, self._device)
            if not seen:  # an input cannot be unbound, to get its default back
                self._bindings[key] = binding
        if states is not None:
            store.bind_states(binding.io, *states)
        mask = np.zeros((rows, capacity if captured else max(lengths)), np.int64)
        for row, length in enumerate(lengths):
            mask[row, :length] = 1
        binding.feed(contract.INPUT_IDS, np.array([row or [0] for row in tokens], np.int64), self._device)
        binding.feed(contract.ATTENTION_MASK, mask, self._device)
        for slot, end in ends.items():
            store.filled[slot] = end
        shape = (rows, keep, self._width)
        with self._running():
            return self._replayer.submit(binding.run, shape).result() if self._replayer else binding.run(shape)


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

    def run(self, shape: tuple[int, int, int]) -> NDArray[np.float32]:
        name = contract.LOGITS
        if self._shapes.get(name) != shape:
            self._shapes.pop(name, None)
            self._values[name] = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, self._device, 0)
            self.io.bind_ortvalue_output(name, self._values[name])
            self.feed(contract.LOGITS_TO_KEEP, np.array(shape[1], np.int64), "cpu")  # read by Slice, on the host
            self._shapes[name] = shape
        self._session.run_with_iobinding(self.io, self._options)
        logits: NDArray[np.float32] = self._values[name].numpy()
        return logits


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
    if metadata.device != "cuda":
        raise InputError(f"{path}: this graph is for the CPU; export it again with --device cuda")
    return [cuda.provider(metadata.cache_type, capture)]
