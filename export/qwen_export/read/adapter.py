"""A PEFT LoRA adapter, merged into each weight as that is read."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from qwen_export.read.jsonfile import read_json
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from qwen_export.read.tensors import EMBEDDING, FLOAT_TYPES, HEAD, SCORE, Header, read_headers
from qwen_runtime.errors import InputError

# These say how it was trained, or which modules have tensors, which the tensors say too.
_HARMLESS = re.compile(
    r"_.*|auto_mapping|base_model_name_or_path|revision|task_type|inference_mode|peft_version|lora_dropout|unsloth.*"
    r"|(target|exclude)_modules|layers_(pattern|to_transform)|megatron_core|qalora_group_size|eva_config|runtime_config"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights
_LORA_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")


@dataclass(frozen=True)
class _Merged(Header):
    base: Header | None = None
    factors: dict[str, Header] = field(default_factory=dict, compare=False)
    scale: float = 1.0
    transposed: bool = False  # an embedding's factors are those of its transpose

    def load(self) -> Tensor:
        assert self.base is not None
        weight, factors = self.base.load().float(), {name: part.load().float() for name, part in self.factors.items()}
        merged = torch.addmm(weight.T if self.transposed else weight, factors["B"], factors["A"], alpha=self.scale)
        if (lengths := factors.get("magnitude_vector")) is not None:
            merged *= lengths.unsqueeze(1) / merged.norm(dim=1, keepdim=True)
        return merged.T.contiguous() if self.transposed else merged


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._settings = settings = JsonObject(read_json(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
        if settings.get("peft_type") != "LORA":
            settings.refuse("peft_type", "only LORA adapters are supported")
        if settings.get("bias", "none") != "none":
            settings.refuse("bias", "trained biases are not supported; merge the adapter with peft")
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            settings.refuse("init_lora_weights", "this changed the base's weights; save it again as plain LoRA")
        self._ranks, self._alphas = self._by_module("rank_pattern"), self._by_module("alpha_pattern")
        self._rank, self._alpha = settings.count("r", 8), settings.positive("lora_alpha", 8)
        self._stabilized, self._dora = settings.flag("use_rslora"), settings.flag("use_dora")
        self._copied = [str(name).rpartition(".")[2] for name in settings.get("modules_to_save", [])]
        for key, value in settings.unread().items():
            if value and not _HARMLESS.fullmatch(key):
                settings.refuse(key, "this option is not supported; merge the adapter with peft")
        self._headers = read_headers([folder / ADAPTER_WEIGHTS])
        if not self._headers:
            raise InputError(f"{folder / ADAPTER_WEIGHTS}: has no tensors; save the adapter again")
        self.vocab_size: int | None = None  # if it has tables of its own

    def apply(self, base: dict[str, Header], tied: bool) -> dict[str, Header]:
        entries, whole = dict(base), {}
        factors: dict[str, dict[str, Header]] = defaultdict(dict)
        for key, header in self._headers.items():
            path = re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", key.removeprefix("base_model.model."))
            if header.dtype not in FLOAT_TYPES:
                raise InputError(f"{header.file}: {key} is {header.dtype}, and an adapter's tensors must be floats")
            if ".original_module." in key and key.replace(".original_module.", ".") in self._headers:
                continue  # the frozen copy of a module to save
            if match := _LORA_KEY.fullmatch(path):
                factors[match[1]][match[2]] = header
            elif (name := _inside_model(path)) in base or name in (HEAD, SCORE):
                whole[name] = header
            else:
                raise _unused(header)
        for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if name in whole:
                self.vocab_size = whole[name].shape[0]
                # peft trains a copy of a module to save, and loads any other in place, where a tie still holds.
                if tied and base.get(HEAD) == base.get(EMBEDDING) and name.partition(".")[0] not in self._copied:
                    entries[other] = whole[name]
        entries |= whole
        for module, own in factors.items():
            if (name := _inside_model(module) + ".weight") not in entries:
                raise _unused(next(iter(own.values())))
            entries[name] = self._merged(module, entries[name], own, transposed=name == EMBEDDING)
        return entries

    def _merged(self, module: str, base: Header, factors: dict[str, Header], transposed: bool) -> Header:
        rank, alpha = _lookup(self._ranks, module, self._rank), _lookup(self._alphas, module, self._alpha)
        rows, columns = base.shape[::-1][:2] if transposed else (base.shape[0], base.shape[-1])
        expected = {"A": (rank, columns), "B": (rows, rank)} | ({"magnitude_vector": (rows,)} if self._dora else {})
        found, first = {name: part.shape for name, part in factors.items()}, next(iter(factors.values()))
        if found != expected:
            raise InputError(
                f"{first.file}: {module} has the factors {found}, but {ADAPTER_CONFIG} and the base model call for "
                f"{expected}; is this the adapter's own base?"
            )
        scale = alpha / (math.sqrt(rank) if self._stabilized else rank)
        return _Merged(first.file, module, base.shape, base.dtype, None, base, factors, scale, transposed)

    def _by_module(self, key: str) -> dict[re.Pattern[str], float]:
        try:
            return {
                re.compile(rf"(.*\.)?({name})"): float(value) for name, value in self._settings.get(key, {}).items()
            }
        except (AttributeError, TypeError, ValueError, re.error):
            self._settings.refuse(key, "must map patterns of module names to numbers")


def _lookup(patterns: dict[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(module)), default)


def _inside_model(path: str) -> str:
    return re.sub(r"^(model\.|language_model\.)*", "", path)


def _unused(header: Header) -> InputError:
    return InputError(f"{header.file}: {header.key} fits no weight of the base's text model, so it would be lost")
