"""A checkpoint's tensors: all checked by name, shape and type up front, then read one at a time."""

import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen_export.model.table import Entry, Shape, gain, layer_table
from qwen_export.model.weights import Stage
from qwen_export.read.config import read_config
from qwen_export.read.jsonfile import refuse_lfs_pointer
from qwen_export.read.source import locate
from qwen_runtime.errors import InputError

_EMBEDDING, _HEAD, _NORM = "embed_tokens.weight", "lm_head.weight", "norm.weight"
_SKIPPED = {"vision": re.compile(r"(model\.)*(language_model\.)?visual\."), "MTP": re.compile(r"(model\.)?mtp\.")}
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_log = logging.getLogger("qwen_export")


@dataclass(frozen=True)
class _Header:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int, int] | None = None  # in a stack of experts: which one, and its first row


class Checkpoint:
    def __init__(self, source: str, revision: str | None = None) -> None:
        located = locate(source, revision)
        self.folder = located.folder
        self.config = config = read_config(self.folder / "config.json")
        headers = _read_headers(located.files)
        if config.family not in ("llama", "qwen2", "qwen3"):
            headers = _text_model_only(headers)
        self._entries = _unstacked(_without_prefix(headers))
        if config.tied:  # either name may hold the one table
            for name, other in ((_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD)):
                if other in self._entries:
                    self._entries.setdefault(name, self._entries[other])
        self._check_against_config()
        # As in transformers, a stored head that differs from the embedding is used, whatever the config says.
        self.tied = self._entries[_HEAD] == self._entries[_EMBEDDING] or _equal(self.read(_HEAD), self.read(_EMBEDDING))

    def stages(self) -> Iterator[Stage]:
        """The weights under the model's own names, in their stored type, with QKV and gate/up packed."""
        yield Stage("embedding", {"table": self.read(_EMBEDDING)})
        for index in range(self.config.layers):
            table = layer_table(self.config, index)
            yield Stage(f"layers.{index}", {name: self._join(table[name], f"layers.{index}.") for name in table}, index)
        norm = self._join(gain(self.config, "norm", self.config.hidden_size))
        yield Stage("head", {"norm": norm, "table": self.read(_HEAD)})

    def _join(self, entry: Entry, prefix: str = "") -> Tensor:
        return entry.join([self.read(prefix + part) for part in entry.parts])

    def read(self, name: str) -> Tensor:
        """One tensor, by its name in the checkpoint less any prefix."""
        entry = self._entries[name]
        # Opened anew each time, so that the pages of tensors already read are let go.
        with safe_open(entry.file, "pt") as file:
            if entry.part is None:
                tensor: Tensor = file.get_tensor(entry.key)
            else:
                expert, row = entry.part
                tensor = file.get_slice(entry.key)[expert, row : row + entry.shape[0]]
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise InputError(f"{entry.file}: {entry.key} has non-finite values (NaN or infinity); the file is damaged")
        return tensor

    def _check_against_config(self) -> None:
        config = self.config
        table = (config.vocab_size, config.hidden_size)
        expected: dict[str, Shape] = {_EMBEDDING: table, _HEAD: table, _NORM: (config.hidden_size,)}
        for layer in range(config.layers):
            for weight in layer_table(config, layer).values():
                expected |= {f"layers.{layer}.{part}": shape for part, shape in weight.parts.items()}
        for name, entry in self._entries.items():
            if entry.dtype not in ("BF16", "F16", "F32"):
                raise InputError(
                    f"{entry.file}: {entry.key} is {entry.dtype}; FP8, AWQ, GPTQ and other quantized weights "
                    "are not supported, so use the bf16, fp16 or fp32 checkpoint"
                )
            if name in expected and entry.shape != expected[name]:
                raise InputError(
                    f"{entry.file}: {entry.key} has shape {list(entry.shape)}, "
                    f"but config.json calls for {list(expected[name])}"
                )
        missing = [name for name in expected if name not in self._entries]
        extra = [entry.key for name, entry in self._entries.items() if name not in expected]
        faults = [f"{label}: {_some(names)}" for label, names in (("missing", missing), ("unexpected", extra)) if names]
        if faults:
            hint = " (tie_word_embeddings is not true)" if missing == [_HEAD] else ""
            raise InputError(f"{self.folder}: the tensors do not match config.json; {'; '.join(faults)}{hint}")


def _read_headers(files: list[Path]) -> dict[str, _Header]:
    entries: dict[str, _Header] = {}
    for path in files:
        refuse_lfs_pointer(path)
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if key in entries:
                        raise InputError(
                            f"{path}: {key} is also in {entries[key].file.name}; download the shards again"
                        )
                    header = file.get_slice(key)
                    entries[key] = _Header(path, key, tuple(header.get_shape()), header.get_dtype())
        except SafetensorError as error:
            raise InputError(f"{path}: cut short, or not a safetensors file ({error}); download it again") from error
    if lora := next((entry for key, entry in entries.items() if ".lora_" in key), None):
        raise InputError(f"{lora.file}: {lora.key} belongs to a LoRA adapter; merge it into its base model first")
    return entries


def _without_prefix(entries: dict[str, _Header]) -> dict[str, _Header]:
    """Key the tensors by their names inside the model, whatever wrapped it when it was saved."""
    prefix = next((key.partition("layers.")[0] for key in entries if key.endswith(".input_layernorm.weight")), "")
    head = next((key for key in entries if key.endswith(_HEAD) and prefix.startswith(key.removesuffix(_HEAD))), None)
    named = {}
    for key, entry in entries.items():
        if not key.endswith("rotary_emb.inv_freq"):  # a stale buffer: the config decides the frequencies
            name = _HEAD if key == head else key.removeprefix(prefix) if key.startswith(prefix) else f"/{key}"
            named[name] = entry
    return named


def _text_model_only(entries: dict[str, _Header]) -> dict[str, _Header]:
    for kind, pattern in _SKIPPED.items():
        if skipped := {key for key in entries if pattern.match(key)}:
            _log.warning(
                "the checkpoint's %d %s tensors are skipped; only the text model is exported", len(skipped), kind
            )
            entries = {key: entry for key, entry in entries.items() if key not in skipped}
    return entries


def _unstacked(entries: dict[str, _Header]) -> dict[str, _Header]:
    """Experts that are stored as one stack, under the names that they have when stored one by one."""
    named = {}
    for name, entry in entries.items():
        stem, _, last = name.rpartition(".")
        kinds = _STACKS.get(last) if stem.endswith(".mlp.experts") and len(entry.shape) == 3 else None
        if kinds is None or entry.shape[1] % len(kinds) or f"{stem}.0.{kinds[0]}.weight" in entries:
            named[name] = entry
            continue
        rows = entry.shape[1] // len(kinds)
        for expert, (index, kind) in itertools.product(range(entry.shape[0]), enumerate(kinds)):
            named[f"{stem}.{expert}.{kind}.weight"] = replace(
                entry, shape=(rows, entry.shape[2]), part=(expert, index * rows)
            )
    return named


def _equal(first: Tensor, second: Tensor) -> bool:
    return all(torch.equal(a.float(), b.float()) for a, b in zip(first.split(1024), second.split(1024), strict=True))


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
