"""How a model is to be loaded: the arguments of Model, and flags of every command."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.cache.budget import Budget
from qwen_runtime.cache.store import Bytes
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import CACHE_TYPES, Metadata, Task

DEFAULT_SLOTS = 8
_MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Loading:
    threads: int | None = None
    device: str | None = None
    context: int | None = None
    slots: int = DEFAULT_SLOTS
    cuda_graph: bool = True
    kernels: str = "auto"
    cache_type: str | None = None
    cache_bytes: int | None = None
    draft: str | os.PathLike[str] | None = None
    adapters: Mapping[str, str | os.PathLike[str]] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_bytes: int | None = None
    image_tokens: int | None = None

    # Users set none of these.
    models: int = 1  # in this process, which share its cores and the budget
    weight_bytes: int = 0  # of all of those
    share: float = 1  # of this model's part of the budget; a drafter has the rest
    stock_context: int | None = None  # the default on stock kernels, where every slot has room for all of it
    adapter_pool: Bytes | None = None  # the adapters, once they are read
    profile_prefix: Path | None = None
    exact: bool = False  # for the gate: keep activations unrounded, at three times the work
    streamed: bool = False  # for the gate: keep no repacked experts, so that a mixture of any size fits in memory

    @property
    def budget(self) -> Budget:
        return Budget(self.cache_bytes, self.slots, self.context, self.weight_bytes, self.models, self.share)

    def check(self, metadata: Metadata) -> None:
        context, most = self.context, metadata.max_positions
        if context is not None and not (isinstance(context, int) and 2 <= context <= most):
            raise InputError(f"context must be from 2 to this model's {most} tokens, not {context}")
        if not isinstance(self.slots, int) or self.slots < 1:
            raise InputError(f"slots must be 1 or more, not {self.slots}")
        if self.threads is not None and not (isinstance(self.threads, int) and 1 <= self.threads <= _MAX_THREADS):
            raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {self.threads}")
        if self.cache_type not in (None, *CACHE_TYPES):
            raise InputError(f"cache_type must be fp32, fp16 or int8, not {self.cache_type!r}")
        for name in ("cache_bytes", "cache_dir_bytes", "image_tokens"):
            if (size := getattr(self, name)) is not None and not (isinstance(size, int) and size > 0):
                raise InputError(f"{name} must be a whole number above 0, not {size!r}")
        for name in ("draft", "cache_dir"):
            if (path := getattr(self, name)) is not None and not _is_path(path):
                raise InputError(f"{name} must be a path, not {path!r:.60}")
        if self.cache_dir_bytes and not self.cache_dir:
            raise InputError("cache_dir_bytes needs a cache_dir")
        if self.adapters is not None and not _are_named_paths(self.adapters):
            raise InputError("adapters must map names to the paths of adapter files")
        for name in ("draft", "adapters", "cache_dir"):
            if getattr(self, name) and metadata.task != Task.GENERATE:
                raise InputError(f"{name} is for models that generate, and this one was made to {metadata.task}")


def _are_named_paths(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) and _is_path(given[name]) for name in given)


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and given != ""
