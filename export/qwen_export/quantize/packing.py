"""Codes to bytes."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.weights import Quantized


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack along the last axis, low bits first. An odd count of 4-bit codes is padded with a zero."""
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def widen(matrix: Quantized) -> Quantized:
    """The same weights in 8 bits, around the middle code: stock kernels have no 5 or 6."""
    shift = 128 - 2 ** (matrix.bits - 1)
    return replace(matrix, codes=matrix.codes + shift, zeros=matrix.zeros + shift, bits=8)
