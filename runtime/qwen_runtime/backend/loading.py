"""How a model is to be loaded: the arguments of Model, and flags of every command."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import CACHE_TYPES, Metadata, Task

KERNELS = ("auto", "native", "stock")
DEFAULT_SLOTS = 8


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
    profile_prefix: Path | None = None
    models: int = 1  # in this process, which share its cores and the default budget of memory
    weight_bytes: int = 0  # of those, to be left out of that budget
    stock_context: int | None = None  # the default on stock kernels, where every slot has room for all of it
    share: float = 1  # of that budget, of which a drafter has the rest

    @property
    def native_options(self) -> list[str]:
        """Those that are set, of the ones that need a generator on the native kernels."""
        return [name for name in ("draft", "adapters", "cache_dir") if getattr(self, name)]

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
        if self.native_options and metadata.task != Task.GENERATE:
            raise InputError(
                f"{self.native_options[0]} is for models that generate, and this one was made to {metadata.task}"
            )


def _are_named_paths(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) and _is_path(given[name]) for name in given)


def _is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and given != ""
