"""How a model is to be loaded: the arguments of Model, and flags of every command."""

from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import CACHE_TYPES, Metadata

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
    profile_prefix: Path | None = None
    models: int = 1  # in this process, which share its cores and the default budget of memory
    weight_bytes: int = 0  # of those, to be left out of that budget
    stock_context: int | None = None  # the default on stock kernels, where every slot has room for all of it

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
