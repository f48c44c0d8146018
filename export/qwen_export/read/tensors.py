"""A checkpoint's tensors, under their names inside the model."""

import itertools
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen_runtime.errors import InputError

EMBEDDING, HEAD, NORM, SCORE = "embed_tokens.weight", "lm_head.weight", "norm.weight", "score.weight"
FLOAT_TYPES = ("BF16", "F16", "F32")
VISION, MTP = "vision", "MTP"
_PARTS = {VISION: re.compile(r"(model\.)*(language_model\.)?visual\."), MTP: re.compile(r"(model\.)?mtp\.")}
FLAGS = {VISION: "--images", MTP: "--mtp"}
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_log = logging.getLogger("qwen_export")


class Codes(NamedTuple):
    """A matrix as (code - zero) * scale, with a zero and a scale for each group of a row."""

    codes: Tensor  # [rows, columns], from 0
    zeros: Tensor  # [rows, groups]
    scales: Tensor
    groups: Tensor  # [columns]: each one's group
    bits: int


@dataclass(frozen=True)
class Header:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int, int] | None = None  # in a stack of experts: which one, and its first row

    @property
    def is_integer(self) -> bool:
        """Whether it has codes."""
        return False

    def codes(self) -> Codes:
        raise NotImplementedError

    def load(self) -> Tensor:
        # Opened anew each time, so that the pages of tensors already read are let go.
        with safe_open(self.file, "pt") as file:
            if self.part is None:
                tensor: Tensor = file.get_tensor(self.key)
            else:
                expert, row = self.part
                tensor = file.get_slice(self.key)[expert, row : row + self.shape[0]]
        return tensor


def safetensors_headers(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: Header(path, key, tuple(own.get_shape()), own.get_dtype()) for key, own in slices.items()}
    except SafetensorError as error:
        raise InputError(f"{path}: cut short, or not a safetensors file ({error}); download it again") from error


def same_values(first: Header, second: Header) -> bool:
    if first == second or first.shape != second.shape:
        return first == second
    pairs = zip(first.load().split(1024), second.load().split(1024), strict=True)
    return all(torch.equal(one.float(), other.float()) for one, other in pairs)


def without_prefix(entries: dict[str, Header]) -> dict[str, Header]:
    """Key the tensors by their names inside the model, whatever wrapped it when it was saved."""
    prefix = next((key.partition("layers.")[0] for key in entries if key.endswith(".input_layernorm.weight")), "")
    named = {}
    for key, entry in entries.items():
        if not key.endswith("rotary_emb.inv_freq"):  # a stale buffer: the config decides the frequencies
            if (head := re.fullmatch(r"(.*?)((lm_head|score)\.\w+)", key)) and prefix.startswith(head[1]):
                named[head[2]] = entry
            else:
                named[key.removeprefix(prefix) if key.startswith(prefix) else f"/{key}"] = entry
    return named


def part_of(entries: dict[str, Header], kind: str) -> dict[str, Header]:
    """A vision tower's tensors, or an MTP head's, under their names inside it."""
    return {key[found.end() :]: entry for key, entry in entries.items() if (found := _PARTS[kind].match(key))}


def text_model_only(entries: dict[str, Header]) -> dict[str, Header]:
    return {key: entry for key, entry in entries.items() if not any(part.match(key) for part in _PARTS.values())}


def mention_skipped(entries: dict[str, Header], kept: Collection[str]) -> None:
    for kind in _PARTS:
        if kind not in kept and (count := len(part_of(entries, kind))):
            _log.warning("the checkpoint's %d %s tensors are skipped; %s keeps them", count, kind, FLAGS[kind])


def unstacked(entries: dict[str, Header]) -> dict[str, Header]:
    """Experts that are stored as one stack, under the names that they have when stored one by one."""
    named = {}
    for name, entry in entries.items():
        stem, _, last = name.rpartition(".")
        kinds = STACKS.get(last) if stem.endswith(".mlp.experts") and len(entry.shape) == 3 else None
        if kinds is None or entry.shape[1] % len(kinds) or f"{stem}.0.{kinds[0]}.weight" in entries:
            named[name] = entry
            continue
        rows = entry.shape[1] // len(kinds)
        for expert, (index, kind) in itertools.product(range(entry.shape[0]), enumerate(kinds)):
            named[f"{stem}.{expert}.{kind}.weight"] = replace(
                entry, shape=(rows, entry.shape[2]), part=(expert, index * rows)
            )
    return named
