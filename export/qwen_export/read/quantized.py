"""The matrices of a quantized release, each gathered from the several tensors that store it."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qwen_export.read import zero_points
from qwen_export.read.scheme import Scheme
from qwen_export.read.tensors import FLOAT_TYPES, Codes, Header
from qwen_runtime.errors import InputError

_PARTS = ["qweight", "qzeros", "scales", "g_idx", "weight", "weight_packed", "weight_shape", "weight_scale"]
_PARTS += ["weight_scale_inv", "weight_zero_point", "weight_g_idx"]
# Scales for rounding activations and the cache, which we do our own way.
_UNUSED = ("input_scale", "input_zero_point", "activation_scale", "k_scale", "v_scale")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight neighbours


@dataclass(frozen=True)
class Coded(Header):
    scheme: Scheme = field(default=Scheme(""), compare=False)
    parts: dict[str, Header] = field(default_factory=dict, compare=False)

    @property
    def is_integer(self) -> bool:
        return "weight" not in self.parts or self.parts["weight"].dtype == "I8"

    def load(self) -> Tensor:
        if not self.is_integer:
            return self._from_fp8()
        codes, zeros, scales, groups, _ = self.codes()
        return (codes - zeros[:, groups]) * scales[:, groups]

    def codes(self) -> Codes:
        parts = {name: header.load() for name, header in self.parts.items()}
        try:
            found = _compressed(parts, self.shape) if "scales" not in parts else _awq_or_gptq(parts, self.scheme.method)
            fits = found.codes.shape == self.shape and found.zeros.shape == found.scales.shape and found.bits in (4, 8)
            fits = fits and len(found.scales) == self.shape[0] and found.groups.shape == self.shape[1:]
            fits = fits and 0 <= int(found.groups.min()) <= int(found.groups.max()) < found.scales.shape[1]
        except (KeyError, IndexError, RuntimeError, ZeroDivisionError):
            fits = False
        if not fits:
            raise self._unknown()
        scheme, where = self.scheme, f"{self.file}: {self.key}"
        if scheme.reordered and found.scales.shape[1] > 1 and not parts.keys() & {"g_idx", "weight_g_idx"}:
            raise InputError(f"{where} is in act-order by its quantization_config, but has no g_idx to give the order")
        if scheme.symmetric is False and not parts.keys() & {"qzeros", "weight_zero_point"}:
            raise InputError(f"{where} is not symmetric by its quantization_config, but has no weight_zero_point")
        if scheme.method.startswith("gptq"):
            found = found._replace(zeros=zero_points.from_gptq(found.zeros, found.bits, scheme, where))
        if scheme.symmetric:
            zero_points.check_centred(found.zeros, found.bits, where)
        elif found.bits == 4:
            zero_points.check_not_shifted(found.codes, found.zeros, found.groups, scheme.method, where)
        return found

    def _from_fp8(self) -> Tensor:
        names = self.parts.keys() - {"weight"}
        if self.parts["weight"].dtype != "F8_E4M3" or names not in ({"weight_scale"}, {"weight_scale_inv"}):
            raise self._unknown()
        if not (scales := self.parts[names.pop()].load()).is_floating_point():  # exponents, stored as bytes
            raise self._unknown()
        weight, scales = self.parts["weight"].load().float(), scales.float()
        if scales.numel() == 1 or (not self.scheme.block and scales.shape == (len(weight), 1)):
            return weight * scales
        if scales.shape != tuple(-(-size // step) for size, step in zip(self.shape, self.scheme.block, strict=False)):
            raise self._unknown()
        rows, columns = (torch.arange(size) // step for size, step in zip(self.shape, self.scheme.block, strict=True))
        return weight * scales[rows][:, columns]

    def _unknown(self) -> InputError:
        found = ", ".join(f"{name} {part.dtype}{list(part.shape)}" for name, part in self.parts.items())
        return InputError(f"{self.file}: {self.key} is in no layout of {self.scheme.method} that is supported: {found}")


def gather_quantized(entries: dict[str, Header], scheme: Scheme) -> dict[str, Header]:
    """Each quantized matrix becomes one entry, under the name that it had in floats."""
    named = {name: entry for name, entry in entries.items() if name.rpartition(".")[2] not in _UNUSED}
    for name, entry in entries.items():
        stem, _, last = name.rpartition(".")
        is_codes = last in ("qweight", "weight_packed") or (last == "weight" and entry.dtype not in FLOAT_TYPES)
        if is_codes and len(entry.shape) == 2:
            kinds = [kind for kind in _PARTS if f"{stem}.{kind}" in named]
            parts = {kind: named.pop(f"{stem}.{kind}") for kind in kinds}
            own = scheme.of(entry.key.rpartition(".")[0])
            named[f"{stem}.weight"] = Coded(entry.file, entry.key, _shape(parts, scheme), "F32", None, own, parts)
    return named | _in_one_convention(named, scheme) if scheme.method.startswith("gptq") else named


def _in_one_convention(entries: dict[str, Header], scheme: Scheme) -> dict[str, Header]:
    """GPTQ's asymmetric matrices, in the convention that a symmetric one of the same release shows."""
    coded = {name: entry for name, entry in entries.items() if isinstance(entry, Coded) and "qzeros" in entry.parts}
    asymmetric = {name: entry for name, entry in coded.items() if not entry.scheme.symmetric}
    witness = next((entry for entry in coded.values() if entry.scheme.symmetric), None)
    if not asymmetric or witness is None:
        return {}
    bits = witness.codes().bits
    shown = zero_points.shown_convention(_unpack(witness.parts["qzeros"].load(), bits), bits) or scheme.method
    if shown != scheme.method and scheme.is_labelled:
        raise InputError(
            f"{witness.file}: {witness.key} has its zero points as in {shown}, but checkpoint_format is "
            f"{scheme.method}; if the release is mislabelled, set that to {shown} in its quantization_config"
        )
    return {name: replace(entry, scheme=entry.scheme._replace(method=shown)) for name, entry in asymmetric.items()}


def _shape(parts: dict[str, Header], scheme: Scheme) -> tuple[int, ...]:
    if "weight_shape" in parts:
        return tuple(parts["weight_shape"].load().flatten().tolist())
    if "qweight" not in parts or "qzeros" not in parts:
        return next(iter(parts.values())).shape
    (height, width), zeros = parts["qweight"].shape, parts["qzeros"].shape[-1]
    return (8 * width, height) if scheme.method == "awq" else (width, height * width // max(zeros, 1))


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)).to(torch.int16)


def _even_groups(columns: int, count: int) -> Tensor:
    if columns % count:
        raise IndexError("the groups do not divide a row")
    return torch.arange(columns) // (columns // count)


def _awq_or_gptq(parts: dict[str, Tensor], method: str) -> Codes:
    """With the zero points as they are stored."""
    scales = parts["scales"].T.float()
    bits = 32 * parts["qzeros"].shape[1] // len(scales)
    zeros = _unpack(parts["qzeros"], bits)
    if method == "awq":
        codes, zeros = (
            part.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T for part in (_unpack(parts["qweight"], 4), zeros)
        )
    else:
        codes, zeros = _unpack(parts["qweight"].T, bits), zeros.T
    groups = parts["g_idx"].long() if "g_idx" in parts else _even_groups(codes.shape[1], scales.shape[1])
    return Codes(codes, zeros, scales, groups, bits)


def _compressed(parts: dict[str, Tensor], shape: tuple[int, ...]) -> Codes:
    (rows, columns), scales, zeros = shape, parts["weight_scale"].float(), parts.get("weight_zero_point")
    if "weight_packed" in parts:
        bits = 32 * parts["weight_packed"].shape[1] // columns
        codes = _unpack(parts["weight_packed"], bits)[:, :columns]
    else:
        bits, codes = 8, parts["weight"].to(torch.int16) + 128
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits).T[:rows]
    else:
        zeros = (torch.zeros(scales.shape) if zeros is None else zeros).to(torch.int16) + 2 ** (bits - 1)
    if scales.numel() == 1:
        scales, zeros = (part.reshape(1, 1).expand(rows, 1) for part in (scales, zeros))
    groups = parts["weight_g_idx"].long() if "weight_g_idx" in parts else _even_groups(columns, scales.shape[1])
    return Codes(codes, zeros, scales, groups, bits)
