"""Codes to bytes."""

import torch.nn.functional as F
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack along the last axis, low bits first. An odd count of 4-bit codes is padded with a zero."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)
