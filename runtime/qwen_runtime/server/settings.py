"""How a server is set up: ort-serve's flags, and the arguments of the Ray Serve application."""

import os
from dataclasses import dataclass
from pathlib import Path

from qwen_runtime.backend.choose import DEFAULT_SLOTS
from qwen_runtime.errors import InputError

API_KEY_VARIABLE = "QWEN_ONNX_API_KEY"
DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Settings:
    model: Path | str
    model_name: str | None = None
    device: str | None = None
    threads: int | None = None
    cuda_graph: bool = True
    context: int | None = None
    slots: int = DEFAULT_SLOTS
    max_queue: int = 64
    max_body_bytes: int = 2**22
    api_key: str | None = None
    kernels: str = "auto"
    cache_type: str | None = None
    cache_bytes: int | None = None
    stall_seconds: int = 30

    def __post_init__(self) -> None:
        if self.max_queue < 0 or min(self.max_body_bytes, self.stall_seconds) < 1:
            raise InputError("max_queue must be 0 or more, and max_body_bytes and stall_seconds 1 or more")
        if self.key == "":  # most likely an unset shell variable
            raise InputError("the API key is empty; give one, or leave it out to serve without")

    @property
    def key(self) -> str | None:
        return os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key
