"""The vision tower: a session of its own, on the CPU, which is opened at the first image."""

import base64
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import PIXELS, TOWER_DATA, WEIGHTS, Metadata
from qwen_runtime.format.modelfile import map_file, weights_path
from qwen_runtime.runners.base import Floats, check_finite
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.session import Session


class Tower(Session):
    """For one thread at a time."""

    def __init__(self, path: Path, metadata: Metadata, asked: Loading, native: bool) -> None:
        super().__init__(metadata, asked)
        self._metadata, self._is_native, self._session = metadata, native, None
        self._weights = np.frombuffer(map_file(weights_path(path, metadata)), np.uint8)  # now, before any rename
        self._options.enable_cpu_mem_arena = False  # its scratch goes back after each image
        self._options.add_session_config_entry("session.force_spinning_stop", "1")
        self._options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._options.add_external_initializers_from_files_in_memory(
            [TOWER_DATA], [self._weights], [len(self._weights)]
        )
        if native:
            library.register(self._options, asked.exact)

    def run(self, pixels: NDArray[np.uint8]) -> Floats:
        """The rows of an image, [height, width, 3]."""
        side = self._metadata.vision["token_side"]
        feeds = {PIXELS: pixels.reshape(len(pixels) // side, side, -1, side, 3)}
        try:
            if self._session is None:
                graph = self._metadata.native_tower_graph if self._is_native else self._metadata.tower_graph
                self._session = ort.InferenceSession(
                    base64.b64decode(graph), self._options, ["CPUExecutionProvider"], enable_fallback=0
                )
            rows: Floats = self._session.run(None, feeds | ({WEIGHTS: self._weights} if self._is_native else {}))[0]
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime {ort.__version__} cannot run the vision tower: {error}") from error
        check_finite(rows)
        return rows
