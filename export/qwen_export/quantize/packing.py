"""Codes to bytes."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.weights import Quantized


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack along the last axis, low bits first. An odd count of 4-bit codes is padded with a zero."""
    if bits == 8:
        return codes
    if bits != 4:
        return _pack_eights(codes, bits)
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _pack_eights(codes: Tensor, bits: int) -> Tensor:
    eights = codes.unflatten(-1, (-1, 8))
    packed: Tensor = eights.new_zeros(*eights.shape[:-1], bits)
    for index, code in enumerate(eights.unbind(-1)):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= code << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= code >> (8 - shift)
    return packed.flatten(-2)


def widen(matrix: Quantized) -> Quantized:
    """The same weights in 8 bits, around the middle code: stock kernels have no 5 or 6."""
    shift = 128 - 2 ** (matrix.bits - 1)
    return replace(matrix, codes=matrix.codes + shift, zeros=matrix.zeros + shift, bits=8)
