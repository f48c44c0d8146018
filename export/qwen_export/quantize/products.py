"""Calibration's large matrix products, in bfloat16 on processors that multiply it natively.

Its rounding is a tenth of a 6-bit grid's. That is too much only for a matrix that is then factored.
"""

import torch
from torch import Tensor

FACTOR_TYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def factor(x: Tensor) -> Tensor:
    return x.to(FACTOR_TYPE)


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    """In FACTOR_TYPE."""
    return factor(left) @ factor(right)
