"""What every ONNX Runtime session of ours has in common."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from qwen_runtime.backend.machine import default_threads
from qwen_runtime.cache.base import Keeper, Pool
from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.snapshots import Snapshots
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata

_MAX_THREADS = 1024
session_owners: "weakref.WeakSet[object]" = weakref.WeakSet()


class Session(ABC):
    """Also owns the memory of what is cached, with room for `states` recurrent states after a blank one."""

    maps_weights = True  # whether it goes on reading their file
    tail_counts: NDArray[np.float32] | None = None  # for each recurrent state, if its kernels can hold guesses back
    _session: Any

    def __init__(
        self, metadata: Metadata, cache_type: str, states: int, threads: int | None, profile_prefix: Path | None
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
            raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {threads}")
        self.metadata, self.cache_type = metadata, cache_type
        self.threads = threads or default_threads(metadata.hidden_size)
        self.busy_seconds = 0.0  # spent inside ONNX Runtime
        self._state_count, self._state_bytes, self._profile_prefix = states, 4 * metadata.state_floats, profile_prefix
        session_owners.add(self)

    @property
    def cache_bytes(self) -> int:
        """What the cache may take at its present size."""
        return self._key_value_bytes + self._state_bytes * self._state_count

    def snapshots(self) -> list[Snapshots]:
        """A new keeper for its recurrent states, if it has any."""
        return [Snapshots(self._state_count, self.tail_counts)] if self.metadata.recurrent_layers else []

    def cache_over(self, pool: Pool, *keepers: Keeper) -> Cache:
        return Cache(f"{self.metadata.data_id} {self.cache_type}", pool, [*self.snapshots(), *keepers])

    def end_profiling(self) -> Path:
        """The file of events, if it was opened with a profile prefix."""
        return Path(self._session.end_profiling())

    @property
    @abstractmethod
    def _key_value_bytes(self) -> int: ...

    def _session_options(self, shares_cores: bool) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # failures come back as exceptions
        options.enable_mem_pattern = False  # a plan is kept for each input shape, and shapes change at every step
        if shares_cores:  # or its threads would spin through another model's step
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._profile_prefix is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(self._profile_prefix)
        return options


def _never_free_inherited() -> None:
    """Freeing a session waits for its threads, which a forked child does not have. Exiting would free it too."""
    for session in session_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited)
