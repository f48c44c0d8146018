"""Open the backend that was asked for, or the fastest that can run a file."""

import logging
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.backend import library, states
from qwen_runtime.backend.base import Backend
from qwen_runtime.backend.machine import usable_memory
from qwen_runtime.backend.native import NativeBackend
from qwen_runtime.backend.native_session import NativeSession, page_bytes, pages_for
from qwen_runtime.backend.session import Session
from qwen_runtime.backend.stock import STOCK_CACHE_TYPES, StockBackend
from qwen_runtime.backend.versions import check_onnxruntime
from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.format.contract import CACHE_TYPES, PAGE_TOKENS, Metadata
from qwen_runtime.format.modelfile import graph_extent, map_file

KERNELS = ("auto", "native", "stock")
DEFAULT_SLOTS = 8
_log = logging.getLogger("qwen_runtime")


@dataclass(frozen=True)
class Loading:
    """Model's arguments."""

    threads: int | None = None
    device: str | None = None
    context: int | None = None
    slots: int = DEFAULT_SLOTS
    cuda_graph: bool = True
    kernels: str = "auto"
    cache_type: str | None = None
    cache_bytes: int | None = None
    profile_prefix: Path | None = None
    shares_cores: bool = False  # with other models in this process

    def check(self, metadata: Metadata) -> None:
        context, most = self.context, metadata.max_positions
        if context is not None and not (isinstance(context, int) and 2 <= context <= most):
            raise InputError(f"context must be from 2 to this model's {most} tokens, not {context}")
        if not isinstance(self.slots, int) or self.slots < 1:
            raise InputError(f"slots must be 1 or more, not {self.slots}")
        if self.kernels not in KERNELS:
            raise InputError(f"kernels must be auto, native or stock, not {self.kernels!r}")
        if self.cache_type not in (None, *CACHE_TYPES):
            raise InputError(f"cache_type must be fp32, fp16 or int8, not {self.cache_type!r}")
        if self.cache_bytes is not None and not (isinstance(self.cache_bytes, int) and self.cache_bytes > 0):
            raise InputError(f"cache_bytes must be a whole number above 0, not {self.cache_bytes!r}")


def open_backend(path: Path, metadata: Metadata, asked: Loading) -> tuple[Backend, int]:
    """The backend, and the longest sequence that it takes."""
    asked.check(metadata)
    device = asked.device or metadata.device
    reason = "stock kernels were asked for" if asked.kernels == "stock" else _why_not_native(path, metadata, device)
    if not reason and asked.kernels == "auto" and library.instruction_set() == "scalar":
        reason = "they are fast only on processors with AVX2, or with Arm's dot product"
    if not reason:
        try:
            return _open_native(path, metadata, asked)
        except InputError:
            raise
        except QwenOnnxError as error:
            reason = str(error)
    if asked.kernels == "native":
        raise InputError(f"{path}: cannot run on the native kernels: {reason}")
    if asked.cache_type not in (None, own := STOCK_CACHE_TYPES[metadata.cache_type]):
        raise InputError(
            f"on stock kernels this file's cache is {own}; {asked.cache_type} needs the native ones, but {reason}"
        )
    check_onnxruntime(path, metadata)
    if asked.kernels == "auto" and _is_quantized_for_cpu(metadata) and not metadata.stock_only:
        _log.warning("running on stock kernels, and not the faster native ones: %s", reason)
    state_count, cache_bytes = _divide_budget(metadata, asked)
    session = Session(
        path,
        metadata,
        device=device,
        threads=asked.threads,
        capture=asked.cuda_graph and device == "cuda",
        profile_prefix=asked.profile_prefix,
        shares_cores=asked.shares_cores,
        memory_limit=cache_bytes,
        states=state_count,
    )
    return StockBackend(session, asked.slots, asked.context), asked.context or metadata.max_positions


def _divide_budget(metadata: Metadata, asked: Loading) -> tuple[int, int | None]:
    """How many recurrent states to keep, and the bytes that are left for keys and values. States get up to half."""
    if not (size := 4 * metadata.state_floats):
        return 0, asked.cache_bytes
    fitting = (asked.cache_bytes or usable_memory() // 2) // 2 // size
    count = max(states.PER_SEQUENCE, min(states.PER_SLOT * asked.slots, fitting))
    if asked.cache_bytes is not None and asked.cache_bytes <= count * size:
        raise InputError(f"this model's recurrent state alone takes {count * size} bytes; give more cache bytes")
    return count, asked.cache_bytes and asked.cache_bytes - count * size


def _is_quantized_for_cpu(metadata: Metadata) -> bool:
    return metadata.precision not in ("fp32", "fp16", "bf16") and (metadata.device, metadata.graph) == ("cpu", "fused")


def _why_not_native(path: Path, metadata: Metadata, device: str) -> str:
    if not metadata.native_graph:
        remedy = "export it again" + ("" if _is_quantized_for_cpu(metadata) else " in int8 or int4, for the CPU")
        return metadata.stock_only or f"this file is older than they are; {remedy}"
    if device != "cpu":
        return "they run on the CPU only"
    if not metadata.data_file:
        with map_file(path) as buffer:
            if graph_extent(buffer)[1] != metadata.graph_end:
                return "another tool has rewritten this file since its export"
    return library.why_unusable()


def _open_native(path: Path, metadata: Metadata, asked: Loading) -> tuple[Backend, int]:
    cache_type = asked.cache_type or metadata.native_cache_type
    size, context = page_bytes(metadata, cache_type), asked.context or metadata.max_positions
    state_count, cache_bytes = _divide_budget(metadata, asked)
    if cache_bytes is not None:
        pages = min(cache_bytes, usable_memory()) // size
    else:
        # Half of the memory, unless one sequence of the context that was asked for takes more.
        one = min(pages_for(asked.context or 0), usable_memory() // size)
        pages = min(asked.slots * (pages_for(context) + 1), max(usable_memory() // 2 // size, one))
    if pages < (needed := pages_for(asked.context or 1)):
        raise InputError(
            f"a cache for {needed * PAGE_TOKENS} tokens takes {needed * size} bytes, and there is room for "
            f"{pages * PAGE_TOKENS} tokens; ask for a smaller context, a narrower cache type or more cache bytes"
        )
    session = NativeSession(
        path,
        metadata,
        cache_type,
        pages,
        states=state_count,
        threads=asked.threads,
        profile_prefix=asked.profile_prefix,
        shares_cores=asked.shares_cores,
    )
    backend = NativeBackend(session, asked.slots)
    if asked.cache_bytes is not None:
        backend.preallocate()
    return backend, min(context, pages * PAGE_TOKENS)
