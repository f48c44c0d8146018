"""One forward pass of the file's own graph, over a cache that is bound in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format import contract
from qwen_runtime.runners import cuda
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.session import Session
from qwen_runtime.runners.sight import Sight, sight_feeds
from qwen_runtime.runners.stock.store import StockStore


class StockSession(Session):
    def __init__(self, path: Path, metadata: contract.Metadata, asked: Loading, store: StockStore) -> None:
        super().__init__(metadata, asked)
        self._store, self._width, options = store, metadata.output_size, self._options
        self._bindings: dict[range, Any] = {}  # by their slots
        self._bound_version = store.version
        self.maps_weights = asked.device != "cuda" and bool(metadata.data_file)
        if metadata.graph == "portable":  # dequantize once, at load, and not at every step
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if asked.streamed:  # the weights stay mapped, and are not copied
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._linked_weights = _follow_link(path, metadata, options)
        if asked.device == "cuda":
            self._open_on_gpu(str(path), cuda.PROVIDER, cuda.attach(options, {}, metadata.cache_type == "bfloat16"))
            return
        try:
            self._session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:
            raise QwenOnnxError(f"{path}: ONNX Runtime {ort.__version__} cannot load it on cpu: {error}") from error

    def forward(
        self,
        first_slot: int,
        tokens: Sequence[Sequence[int]],
        cached: Sequence[int],
        keep: int = 1,
        states: tuple[int, int] | None = None,
        sights: Sequence[Sight | None] = (),
    ) -> Floats:
        """Feed row i after the first cached[i] tokens of slot first_slot + i. An empty row is idle, and gets a filler.

        A recurrent model takes one row, and the numbers of the states to read and to write.
        Returns logits [rows, keep, vocabulary].
        """
        store, (slot_count, capacity), new = self._store, self._store.shape, len(tokens[0])
        slots = range(first_slot, first_slot + len(tokens))
        ends = {slot: start + new for slot, row, start in zip(slots, tokens, cached, strict=True) if row}
        lengths = np.array([ends.get(slot) or min(store.filled[slot] + 1, capacity) for slot in slots])
        # CUDA's attention kernel clamps bad lengths without a word.
        if lengths.max() > capacity or slots.stop > slot_count:
            raise QwenOnnxError(f"{lengths.max()} tokens in slot {slots[-1]} do not fit the cache")
        feeds = sight_feeds(sights, [new] * len(slots))
        binding = self._binding(slots, is_kept=not feeds)  # an input cannot be unbound, to get its default back
        feeds[contract.INPUT_IDS] = np.array([row or [0] for row in tokens], np.int64)
        feeds[contract.ATTENTION_MASK] = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        feeds[contract.LOGITS_TO_KEEP] = np.array(keep, np.int64)
        for name, array in feeds.items():  # at every step, since binding copies them to a device just once
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        logits = np.empty((len(slots), keep, self._width), np.float32)
        binding.bind_output(contract.LOGITS, "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        if states is not None:
            store.bind_states(binding, *states)
        for slot, end in ends.items():
            store.filled[slot] = end
        with self._running():
            self._session.run_with_iobinding(binding, self._run_options)
        return logits

    def _binding(self, slots: range, is_kept: bool) -> Any:
        if self._bound_version != self._store.version:
            self._bindings, self._bound_version = {}, self._store.version
        if is_kept and slots in self._bindings:
            return self._bindings[slots]
        binding = self._session.io_binding()
        self._store.bind_slots(binding, slots)
        if is_kept:
            self._bindings[slots] = binding
        return binding


def _follow_link(path: Path, metadata: contract.Metadata, options: Any) -> NDArray[np.uint8] | None:
    """ONNX Runtime will not follow a link from the model's folder to weights elsewhere, so hand it the bytes."""
    data = path.parent / metadata.data_file
    if not metadata.data_file or not data.is_symlink() or data.resolve().parent == path.resolve().parent:
        return None
    weights = np.memmap(data, np.uint8, "r")
    options.add_external_initializers_from_files_in_memory([metadata.data_file], [weights], [len(weights)])
    return weights
