"""What kind of file to write."""

from dataclasses import dataclass
from pathlib import Path

import torch

from qwen_export.model.config import Config
from qwen_export.model.weights import block_size
from qwen_runtime.errors import InputError

_FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    activations: str = "fp32"
    device: str = "cpu"
    graph: str = "fused"
    layout: str = "file"
    single_file: bool = False
    calibrate: bool = False
    calibration_text: Path | None = None  # with none, the model writes its own

    def __post_init__(self) -> None:
        if self.device == "cuda" and self.activations == "fp32":
            raise InputError("CUDA's attention kernel takes no fp32; use --precision bf16, fp16, int8 or int4")
        if self.device == "cpu" and self.activations == "bf16":
            raise InputError("bf16 runs only on CUDA; add --device cuda")
        if self.bits is None and self.activations != self.precision:
            raise InputError("--activations applies to int8 and int4 only")
        if self.graph == "portable" and self.activations != "fp32":
            raise InputError("--graph portable has fp32 activations; leave out --device cuda, fp16 and bf16")
        if self.calibrate and self.bits != 4:
            raise InputError("--calibration applies to --precision int4 only")
        if self.layout == "hub" and self.activations == "bf16":
            raise InputError("transformers.js has no bf16; for --layout hub use fp16")

    @property
    def bits(self) -> int | None:
        return _BITS.get(self.precision)

    @property
    def dtype(self) -> torch.dtype:
        return _FLOAT_TYPES[self.activations]

    @property
    def int8_activations(self) -> bool:
        """Whether the matrix kernels round their inputs to 8 bits, as the CPU's fast ones do."""
        return self.bits is not None and self.graph == "fused" and self.activations == "fp32"

    @property
    def rotated(self) -> bool:
        """Rotation helps rounded activations and calibrated weights. It harms 4-bit nearest rounding."""
        return self.calibrate or (self.bits == 8 and self.int8_activations)

    @property
    def rescored(self) -> bool:
        return self.bits == 4 and self.int8_activations

    def check(self, config: Config) -> None:
        if self.graph == "fused" and config.head_dim % 16:
            raise InputError(
                f"head_dim is {config.head_dim}, and fused attention needs a multiple of 16; use --graph portable"
            )
        if self.graph == "fused" and config.rotary_dim % 16:
            raise InputError(
                f"RoPE turns {config.rotary_dim} channels, and fused attention needs 16, 32, ...; use --graph portable"
            )
        if config.delta_net and self.activations != "fp32":
            raise InputError(f"{config.family}: DeltaNet layers are exported for the CPU only, in fp32, int8 or int4")
        if config.experts and self.bits and self.activations != "fp32":
            raise InputError(
                f"{config.family}: quantized experts are exported for the CPU only; on CUDA use bf16 or fp16"
            )
        if config.experts and self.bits and not (block_size(config.hidden_size) and block_size(config.experts.size)):
            raise InputError(f"{config.family}: experts can be quantized only if their widths are multiples of 16")
        if (config.delta_net or config.experts) and self.layout == "hub":
            raise InputError(f"{config.family}: --layout hub takes dense qwen2, qwen3 and llama models only")
