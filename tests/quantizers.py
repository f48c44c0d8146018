"""Round a checkpoint and store it as quantized releases do. tests/interop holds these layouts to theirs."""

import torch

from checkpoints import edit_json, edit_tensors

GROUP = 32


def rounded(weight, bits=4, symmetric=True):
    """Codes, zero points and scales, and the matrix that they stand for."""
    groups, top = weight.float().unflatten(1, (-1, GROUP)), 2**bits - 1
    low, high = (-groups.abs().amax(-1), groups.abs().amax(-1)) if symmetric else groups.aminmax(dim=-1)
    scales = ((high - low) / top).half().float().clamp(min=2**-14)
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return codes.flatten(1), zeros, scales, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def packed(codes, bits=4, order=None):
    """Into 32-bit words along the last axis, lowest bits first."""
    words = codes.long().unflatten(-1, (-1, 32 // bits))
    return ((words[..., order] if order else words) << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(weight, bits=4, symmetric=True, less=1):
    codes, zeros, scales, floats = rounded(weight, bits, symmetric)
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - less, bits), "scales": scales.T.half()}
    return parts | {"g_idx": torch.arange(weight.shape[1]).int() // GROUP}, floats


def awq(weight, less=0, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    codes, zeros, scales, floats = rounded(weight, symmetric=False)
    parts = {"qweight": packed(codes.T, order=list(order)), "qzeros": packed(zeros.T - less, order=list(order))}
    return parts | {"scales": scales.T.half()}, floats


def compressed(weight, symmetric=True):
    codes, zeros, scales, floats = rounded(weight, symmetric=symmetric)
    parts = {"weight_packed": packed(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return parts | ({} if symmetric else {"weight_zero_point": packed(zeros.T).T}), floats


def quantize_in_place(folder, config, choose):
    """`choose` gives a matrix's quantizer by its name, or None. Returns the matrices that the codes stand for."""
    floats = {}

    def replace(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and choose(name)]:
            parts, floats[name] = choose(name)(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + kind: part.contiguous() for kind, part in parts.items()}

    edit_tensors(folder, replace)
    edit_json(folder / "config.json", quantization_config=config)
    return floats
