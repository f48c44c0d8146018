"""Open the runner that was asked for, or the fastest that can run a file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwen_runtime.backend import buffers, library
from qwen_runtime.backend.adapters import Adapters
from qwen_runtime.backend.base import ExtraInputs, Runner
from qwen_runtime.backend.loading import Loading
from qwen_runtime.backend.machine import usable_memory
from qwen_runtime.backend.native import NativeRunner
from qwen_runtime.backend.native_session import NativeSession, page_bytes, pages_for, state_bytes
from qwen_runtime.backend.stock import StockRunner
from qwen_runtime.backend.stock_session import StockSession
from qwen_runtime.backend.versions import check_onnxruntime
from qwen_runtime.cache import snapshots
from qwen_runtime.cache.entries import DEFAULT_BYTES, Entries
from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.format.contract import PAGE_TOKENS, Metadata
from qwen_runtime.format.modelfile import graph_extent, map_file

# What fp32 files say that were exported before the kernels could run them.
_ONCE_INTEGERS_ONLY = "they run exports made with an integer --precision, for the CPU, with the fused graph"

_log = logging.getLogger("qwen_runtime")


def open_runner(
    path: Path, metadata: Metadata, asked: Loading, extras: Sequence[ExtraInputs] = ()
) -> tuple[Runner, int]:
    """The runner, and the longest sequence that it takes."""
    asked.check(metadata)
    device = asked.device or metadata.device
    reason = "stock kernels were asked for" if asked.kernels == "stock" else why_not_native(path, metadata, device)
    needs_native = ["a compact file"] if metadata.compact else asked.native_options
    if not reason and asked.kernels == "auto" and not needs_native and library.instruction_set() == "scalar":
        reason = "they are fast only on processors with AVX2, or with Arm's dot product"
    if not reason:
        try:
            return _open_native(path, metadata, asked, extras)
        except InputError:
            raise
        except QwenOnnxError as error:
            reason = str(error)
    if asked.kernels == "native":
        raise InputError(f"{path}: cannot run on the native kernels: {reason}")
    if needs_native:
        raise InputError(f"{path}: {needs_native[0]} can run only on the native kernels, but {reason}")
    if asked.cache_type not in (None, own := metadata.stock_cache_type):
        raise InputError(
            f"on stock kernels this file's cache is {own}; {asked.cache_type} needs the native ones, but {reason}"
        )
    check_onnxruntime(path, metadata, device)
    if asked.kernels == "auto" and (metadata.native_graph or _is_older_than_its_kernels(metadata)) and device == "cpu":
        _log.warning("running on stock kernels, and not the faster native ones: %s", reason)
    if asked.context is None and asked.stock_context:
        asked = replace(asked, context=min(asked.stock_context, metadata.max_positions))
    state_count, cache_bytes = _divide_budget(replace(asked, share=1), 4 * metadata.state_floats)
    # Alone, it may use all of the memory. Beside others it has its budget, or what one sequence takes.
    one = buffers.cache_bytes(metadata, 1, asked.context or 0)
    memory_limit = cache_bytes if asked.cache_bytes else max(cache_bytes, one) if asked.models > 1 else None
    session = StockSession(
        path,
        metadata,
        device=device,
        threads=asked.threads,
        capture=asked.cuda_graph and device == "cuda",
        profile_prefix=asked.profile_prefix,
        shares_cores=asked.models > 1,
        memory_limit=memory_limit,
        states=state_count,
    )
    return StockRunner(session, asked.slots, asked.context), asked.context or metadata.max_positions


def default_budget(weight_bytes: int) -> int:
    """For the caches of all models: half of the memory that their weights leave, which counts as a quarter at least."""
    memory = usable_memory()
    return max(memory - weight_bytes, memory // 4) // 2


def _divide_budget(asked: Loading, size: int) -> tuple[int, int]:
    """How many recurrent states to keep, and the bytes that are left for keys and values. States get up to half."""
    budget = int((asked.cache_bytes or default_budget(asked.weight_bytes) // asked.models) * asked.share)
    if not size:
        return 0, budget
    count = max(snapshots.PER_SEQUENCE, min(snapshots.PER_SLOT * asked.slots, budget // 2 // size))
    if asked.cache_bytes is not None and budget <= count * size:
        raise InputError(f"this model's recurrent state alone takes {count * size} bytes; give more cache bytes")
    return count, max(0, budget - count * size)


def _is_older_than_its_kernels(metadata: Metadata) -> bool:
    """Whether exporting it again would give it a native graph."""
    is_for_them = (metadata.device, metadata.graph, metadata.cache_type) == ("cpu", "fused", "float32")
    return is_for_them and not metadata.native_graph and metadata.stock_only in ("", _ONCE_INTEGERS_ONLY)


def why_not_native(path: Path, metadata: Metadata, device: str) -> str:
    """Empty if the native kernels can run this file here."""
    if _is_older_than_its_kernels(metadata):
        return "this file is older than they are; export it again"
    if not metadata.native_graph:
        return metadata.stock_only or "they run exports for the CPU with the fused graph"
    if device != "cpu":
        return "they run on the CPU only"
    if not metadata.data_file:
        with map_file(path) as buffer:
            if graph_extent(buffer)[1] != metadata.graph_end:
                return "another tool has rewritten this file since its export"
    return library.why_unusable()


def _open_native(path: Path, metadata: Metadata, asked: Loading, extras: Sequence[ExtraInputs]) -> tuple[Runner, int]:
    cache_type = asked.cache_type or metadata.native_cache_type
    size, context = page_bytes(metadata, cache_type), asked.context or metadata.max_positions
    state_size = state_bytes(metadata) if asked.cache_bytes is None else 4 * metadata.state_floats
    (state_count, cache_bytes), tails = _divide_budget(asked, state_size), True
    if asked.cache_bytes is not None and state_count:  # tails come out of the states' share, so the context stays
        fewer = state_count * state_size // state_bytes(metadata)
        state_count, tails = (fewer, True) if fewer >= snapshots.PER_SLOT else (state_count, False)
    if asked.cache_bytes is not None:
        pages = min(cache_bytes, usable_memory()) // size
    else:
        # Its budget, unless one sequence of the context that was asked for takes more.
        one = min(pages_for(asked.context or 0), usable_memory() // size)
        pages = min(asked.slots * (pages_for(context) + 1), max(cache_bytes // size, one))
    if pages < (needed := pages_for(asked.context or 1)):
        raise InputError(
            f"a cache for {needed * PAGE_TOKENS} tokens takes {needed * size} bytes, and there is room for "
            f"{pages * PAGE_TOKENS} tokens; ask for a smaller context, a narrower cache type or more cache bytes"
        )
    adapters = Adapters(asked.adapters, path, metadata) if asked.adapters else None
    disk = Entries(Path(asked.cache_dir), asked.cache_dir_bytes or DEFAULT_BYTES) if asked.cache_dir else None
    session = NativeSession(
        path,
        metadata,
        cache_type,
        pages,
        states=state_count,
        threads=asked.threads,
        profile_prefix=asked.profile_prefix,
        shares_cores=asked.models > 1,
        tails=tails,
        extras=[*extras, adapters] if adapters else extras,
    )
    runner = NativeRunner(session, asked.slots, disk)
    runner.adapters = adapters.by_name if adapters else {}
    if asked.cache_bytes is not None:
        runner.cache.pool.preallocate()
    return runner, min(context, pages * PAGE_TOKENS)
