"""The vision tower: a session of its own, opened at the first image, and the rows of the latest images."""

import base64
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.backend import library
from qwen_runtime.backend.base import Floats, check_finite
from qwen_runtime.backend.session import session_owners
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import KEY_PREFIX, PIXELS, TOWER_DATA, WEIGHTS, Metadata
from qwen_runtime.format.modelfile import map_file

_KEPT_BYTES = 2**27


class Tower:
    """For one thread at a time. `exact` keeps the native kernels from rounding activations."""

    def __init__(self, path: Path, metadata: Metadata, threads: int, native: bool, exact: bool = False) -> None:
        self._metadata, self._threads, self._is_native, self._is_exact = metadata, threads, native, exact
        self._weights = np.frombuffer(
            map_file(path.parent / metadata.data_file), np.uint8
        )  # its name may go to another
        self._session: Any = None
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()
        session_owners.add(self)

    def rows(self, pixels: NDArray[np.uint8], digest: bytes) -> Floats:
        """Of an image, [height, width, 3], that this digest stands for."""
        if digest not in self._kept:
            self._kept[digest] = self.run(pixels)
        self._kept.move_to_end(digest)
        while len(self._kept) > 1 and sum(rows.nbytes for rows in self._kept.values()) > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[digest]

    def run(self, pixels: NDArray[np.uint8]) -> Floats:
        side = self._metadata.vision["token_side"]
        blocks = pixels.reshape(len(pixels) // side, side, -1, side, 3)
        try:
            self._session = self._session or self._open()
            rows: Floats = self._session.run(
                None, {PIXELS: blocks} | ({WEIGHTS: self._weights} if self._is_native else {})
            )[0]
        except Exception as error:
            raise QwenOnnxError(f"ONNX Runtime {ort.__version__} cannot run the vision tower: {error}") from error
        check_finite(rows)
        return rows

    def _open(self) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        options.enable_mem_pattern = options.enable_cpu_mem_arena = False  # its scratch goes back after each image
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_external_initializers_from_files_in_memory([TOWER_DATA], [self._weights], [len(self._weights)])
        if self._is_native:
            entries = {"instruction_set": library.instruction_set(), "exact": str(int(self._is_exact))}
            for key, value in (entries | {"weights_are_mapped": "1"}).items():
                options.add_session_config_entry(KEY_PREFIX + key, value)
            options.register_custom_ops_library(str(library.path()))
        graph = base64.b64decode(self._metadata.native_tower_graph if self._is_native else self._metadata.tower_graph)
        return ort.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
