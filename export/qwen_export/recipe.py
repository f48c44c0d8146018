"""What kind of file to write."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from qwen_export.model.config import Config
from qwen_export.model.weights import block_size
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task

_FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BITS = {"int8": 8, "int6": 6, "int5": 5, "int4": 4, "auto": 4}
HEAD = "head.coarse_table"


@dataclass(frozen=True)
class Recipe:
    precision: str = "fp32"
    activations: str = "fp32"
    device: str = "cpu"
    graph: str = "fused"
    layout: str = "file"
    single_file: bool = False
    compact: bool = False
    mtp: bool = False
    images: bool = False
    gpu: bool = True  # a file that only this export will run has no need of it
    float_tower_blocks: int = 0  # the first ones of a quantized tower
    calibrate: bool = False
    quick_calibration: bool = False  # on less text, and one-sided
    calibration_text: Path | None = None  # with none, the model writes its own
    carried: bool = False  # a quantized release's codes stay as they are
    widths: dict[str, int] = field(default_factory=dict)  # for auto: bits by matrix, as width_key names them

    def __post_init__(self) -> None:
        if self.device == "cuda" and self.activations == "fp32":
            raise InputError("CUDA's attention kernel takes no fp32; use --precision bf16, fp16, int8 or int4")
        if self.device == "cpu" and self.activations == "bf16":
            raise InputError("bf16 runs only on CUDA; add --device cuda")
        if self.bits is None and self.activations != self.precision:
            raise InputError("--activations applies to int8 and int4 only")
        if self.graph == "portable" and self.is_half:
            raise InputError("--graph portable has fp32 activations; leave out --device cuda, fp16 and bf16")
        if self.precision in ("int5", "int6", "auto") and self.is_half:
            raise InputError(f"--precision {self.precision} is for the CPU; on CUDA use int8 or int4")
        if self.precision == "auto" and not self.calibrate:
            raise InputError("--precision auto always calibrates; leave out --no-calibration")
        if self.compact and (self.single_file or self.layout == "hub"):
            raise InputError("--compact is for the native kernels alone; leave out --single-file and --layout hub")
        if self.images and (self.is_half or self.single_file or self.layout == "hub"):
            raise InputError(
                "--images is for the CPU, in two files; leave out cuda, fp16, --single-file and --layout hub"
            )
        if self.mtp and self.single_file:
            raise InputError("--mtp keeps its weights in the data file; leave out --single-file")
        if self.layout == "hub" and self.activations == "bf16":
            raise InputError("transformers.js has no bf16; for --layout hub use fp16")

    @property
    def bits(self) -> int | None:
        return _BITS.get(self.precision)

    @property
    def dtype(self) -> torch.dtype:
        return _FLOAT_TYPES[self.activations]

    @property
    def exact(self) -> bool:
        """Whether every weight keeps all of its bits, and all arithmetic is in float32."""
        return self.precision == "fp32"

    @property
    def is_half(self) -> bool:
        """Whether the file's own graph computes in 16 bits, as GPUs do."""
        return self.dtype != torch.float32

    @property
    def carried_graphs(self) -> list[str]:
        """Those that the metadata holds beside the file's own, wherever the model's shape allows."""
        wanted = {"native": self.graph == "fused" and not self.is_half, "mtp": self.mtp, "tower": self.images}
        wanted["gpu"] = self.gpu and self.graph == "fused" and not self.compact
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @property
    def int8_activations(self) -> bool:
        """Whether the matrix kernels round their inputs to 8 bits, as the CPU's fast ones do."""
        return self.bits is not None and "native" in self.carried_graphs

    @property
    def rotated(self) -> bool:
        """Rotation helps rounded activations and calibrated weights. It harms 4-bit nearest rounding."""
        return self.calibrate or (self.bits in (5, 6, 8) and self.int8_activations and not self.carried)

    @property
    def stored_bits(self) -> int | None:
        """At most."""
        return self.bits and (4 if self.precision == "int4" else 8)

    @property
    def head_bits(self) -> int | None:
        """Of the coarse table that picks the tokens to rescore; None if the fine one gives all logits."""
        bits = self.widths.get(HEAD) or {4: 4, 5: 4, 6: 5}.get(self.bits or 8, 8)
        return bits if bits < 8 and self.int8_activations and not self.carried else None

    @property
    def table_bits(self) -> int:
        """Only beside calibrated 4-bit layers is the loss of a narrower table too small to matter."""
        return 6 if self.precision == "int4" and self.calibrate and self.head_bits else 8

    @property
    def scale_type(self) -> torch.dtype:
        """What scales are rounded to. A compact file then stores them in that."""
        return torch.bfloat16 if self.table_bits < 8 else self.dtype

    def bits_of(self, stage: str, name: str) -> int:
        assert self.bits is not None
        return self.widths.get(width_key(stage, name), self.bits)

    def check(self, config: Config) -> None:
        """Once the source has had its say in the precision."""
        if self.calibrate and self.bits in (None, 8):
            raise InputError("--calibration applies to --precision int4, int5, int6 and auto only")
        if self.quick_calibration and not self.calibrate:
            raise InputError("--quick-calibration applies to --precision int4, int5, int6 and auto only")
        if self.mtp and not (config.gated_attention and config.task == Task.GENERATE):
            raise InputError(
                f"--mtp is for generators of Qwen3.5 and Qwen3-Next, not {config.family} made to {config.task}"
            )
        if config.task != Task.GENERATE and self.precision == "auto":
            raise InputError("--precision auto is for models that generate")
        if config.task != Task.GENERATE and self.calibrate and self.calibration_text is None:
            raise InputError(
                f"a model made to {config.task} cannot write its own calibration text; "
                "pass --calibration FILE or --no-calibration, or use --precision int8"
            )
        if config.task != Task.GENERATE and self.layout == "hub":
            raise InputError("--layout hub is for models that generate")
        if self.graph == "fused" and config.head_dim % 16:
            raise InputError(
                f"head_dim is {config.head_dim}, and fused attention needs a multiple of 16; use --graph portable"
            )
        if self.graph == "fused" and config.rotary_dim % 16:
            raise InputError(
                f"RoPE turns {config.rotary_dim} channels, and fused attention needs 16, 32, ...; use --graph portable"
            )
        if config.delta_net and self.is_half:
            raise InputError(
                f"{config.family}: DeltaNet layers have no 16-bit graph; an export for the CPU runs on GPUs too"
            )
        if config.experts and self.bits and self.is_half:
            raise InputError(
                f"{config.family}: quantized experts are exported for the CPU only; on CUDA use bf16 or fp16"
            )
        if config.experts and self.bits and not (block_size(config.hidden_size) and block_size(config.experts.size)):
            raise InputError(f"{config.family}: experts can be quantized only if their widths are multiples of 16")
        if (config.delta_net or config.experts) and self.layout == "hub":
            raise InputError(f"{config.family}: --layout hub takes dense qwen2, qwen3 and llama models only")


def width_key(stage: str, name: str) -> str:
    """A layer's experts are stored together, so they share a width."""
    return f"{stage}.{name.partition('.')[0]}"
