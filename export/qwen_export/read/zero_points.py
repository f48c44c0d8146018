"""Hold a matrix's zero points to what the config says of them. Read one step off, they wreck a model in silence."""

import torch
from torch import Tensor

from qwen_export.read.scheme import Scheme
from qwen_runtime.errors import InputError

_SAMPLED_ROWS = 256


def shown_convention(stored: Tensor, bits: int) -> str | None:
    """A symmetric matrix has every zero point at the centre, which gptq stores less 1 and gptq_v2 as it is."""
    centre = 2 ** (bits - 1)
    return next((name for name, value in (("gptq", centre - 1), ("gptq_v2", centre)) if (stored == value).all()), None)


def from_gptq(stored: Tensor, bits: int, scheme: Scheme, where: str) -> Tensor:
    shown = shown_convention(stored, bits)
    if shown and not scheme.symmetric and shown != scheme.method:
        raise InputError(
            f"{where} has the zero points of a symmetric matrix in {shown}, but its quantization_config says "
            f"{scheme.method} and not sym; if the release is mislabelled, set sym to true there"
        )
    return stored + int((shown or scheme.method) == "gptq")


def check_centred(zeros: Tensor, bits: int, where: str) -> None:
    if (zeros != 2 ** (bits - 1)).any():
        raise InputError(
            f"{where} is said to be symmetric, but its zero points are off centre; "
            "if the release is mislabelled, say in its quantization_config that it is not symmetric"
        )


def check_not_shifted(codes: Tensor, zeros: Tensor, groups: Tensor, method: str, where: str) -> None:
    """Weights average about 0, so the 4-bit codes of a group average about its zero point, not a step beside it."""
    codes, zeros = codes[:_SAMPLED_ROWS].float(), zeros[:_SAMPLED_ROWS].float()
    means = torch.zeros_like(zeros).index_add_(1, groups, codes) / groups.bincount(minlength=zeros.shape[1])
    shifts = means - zeros
    # Codes that were drawn at random, and not rounded from weights, do not follow their zero points.
    if shifts.var(correction=0) < 0.8 * zeros.var(correction=0) and abs(shift := float(shifts.mean())) > 0.7:
        other = {("gptq", -1): "gptq_v2", ("gptq_v2", 1): "gptq"}.get((method, round(shift)))
        remedy = f"set checkpoint_format to {other} in its quantization_config" if other else "use the bf16 checkpoint"
        raise InputError(
            f"{where}, read as {method}, has weights that average {shift:+.1f} steps and not 0, "
            f"so its zero points are mislabelled; {remedy}"
        )
