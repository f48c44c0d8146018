"""One forward pass of the GPU's step graph. Its outputs stay on the device until they are asked for."""

import base64
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qwen_runtime.format import contract, gpu
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import map_file, weights_path
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.gpu.packing import Feeds
from qwen_runtime.runners.gpu.providers import PROVIDERS
from qwen_runtime.runners.gpu.store import GpuStore
from qwen_runtime.runners.gpu.thread import free_on_gpu_thread, on_gpu_thread
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.session import Session

_NO_CAPTURE = -1


class GpuSession(Session):
    maps_weights = False

    @on_gpu_thread
    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        free_on_gpu_thread(self)
        super().__init__(metadata, asked)
        self._device, self._captures, provider = str(asked.device), asked.cuda_graph, PROVIDERS[str(asked.device)]
        self._weights = np.frombuffer(map_file(weights_path(path, metadata)), np.uint8)
        options = self._options
        options.add_external_initializers_from_files_in_memory(
            [contract.WEIGHTS], [self._weights], [len(self._weights)]
        )
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        settings = provider.settings | {provider.capture_setting: str(int(asked.cuda_graph))}
        self.gpu_name = f"{provider.attach(options, settings, metadata.cache_type == 'bfloat16')} ({self._device})"
        self._open_on_gpu(base64.b64decode(metadata.gpu_graph), provider.name, self.gpu_name, gpu.HOST_NODES)
        self._widths = {contract.LOGITS: metadata.output_size}
        self._widths |= {each.name: each.shape[1] for each in self._session.get_outputs() if each.name == gpu.SHORTLIST}
        self._captured: dict[tuple[int, ...], Step] = {}

    @on_gpu_thread
    def run(self, feeds: Feeds, store: GpuStore, may_capture: bool) -> "Step":
        """What it returns is valid until the next call."""
        with self._running():
            return self._run(feeds, store, may_capture and self._captures)

    def _run(self, feeds: Feeds, store: GpuStore, captures: bool) -> "Step":
        shape = feeds[contract.PAGE_TABLE].shape
        if not captures or (step := self._captured.get(shape)) is None:
            number = 1 + len(self._captured) if captures else _NO_CAPTURE
            step = Step(self._session, self._device, feeds, self._widths, number)
            store.bind(step.binding)
            if captures:
                self._captured[shape] = step
        step.run(feeds)
        return step


class Step:
    """The device's buffers for steps of one shape. Each input has its own, since WebGPU's take no offset."""

    def __init__(self, session: Any, device: str, feeds: Feeds, widths: dict[str, int], number: int) -> None:
        free_on_gpu_thread(self)
        self.binding, self._session, self._options = session.io_binding(), session, ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(number))
        # The session's own memory is quick to get, but a captured graph goes on using parts of it that count as free.
        allocate, rows = session.create_ortvalue_from_shape_and_type, len(feeds[gpu.KEPT_ROWS])
        if number != _NO_CAPTURE:
            allocate = ort.OrtValue.ortvalue_from_shape_and_type
        self._inputs = {name: allocate(array.shape, array.dtype, device) for name, array in feeds.items()}
        self._outputs = {name: allocate((rows, width), np.float32, device) for name, width in widths.items()}
        for name, buffer in self._inputs.items():
            self.binding.bind_ortvalue_input(name, buffer)
        for name, buffer in self._outputs.items():
            self.binding.bind_ortvalue_output(name, buffer)
        self._sent: dict[str, bytes] = {}
        self._logits: Floats | None = None

    def run(self, feeds: Feeds) -> None:
        self._logits = None
        for name, array in feeds.items():
            if (content := array.tobytes()) != self._sent.get(name):  # most stay the same from token to token
                self._inputs[name].update_inplace(array)
                self._sent[name] = content
        self._session.run_with_iobinding(self.binding, self._options)
        if gpu.SHORTLIST in self._outputs:
            self.shortlists: Floats = self._outputs[gpu.SHORTLIST].numpy()

    def logits(self, row: int) -> Floats:
        if self._logits is None:
            self._logits = self._fetch_logits()
        logits: Floats = self._logits[row]
        return logits

    @on_gpu_thread
    def _fetch_logits(self) -> Floats:
        logits: Floats = self._outputs[contract.LOGITS].numpy()
        return logits
