"""What kind of file to write."""

from dataclasses import dataclass

import torch

from qwen_export.config import Config
from qwen_runtime.errors import InputError

_FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    activations: str = "fp32"
    device: str = "cpu"
    graph: str = "fused"

    @property
    def bits(self) -> int | None:
        return _BITS.get(self.precision)

    @property
    def dtype(self) -> torch.dtype:
        return _FLOAT_TYPES[self.activations]

    def check(self, config: Config) -> None:
        if self.graph == "fused" and config.head_dim % 16:
            raise InputError(
                f"head_dim is {config.head_dim}, and fused attention needs a multiple of 16; use --graph portable"
            )
