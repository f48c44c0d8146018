"""A checkpoint's tensors: all checked by name, shape and type up front, then read one at a time."""

import copy
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.table import Entry, Shape, gain, layer_table
from qwen_export.model.weights import Stage
from qwen_export.read.adapter import Adapter
from qwen_export.read.config import read_config
from qwen_export.read.located import Rounding
from qwen_export.read.quantized import gather_quantized
from qwen_export.read.scheme import read_scheme
from qwen_export.read.source import locate
from qwen_export.read.task import answer_ids, infer_task
from qwen_export.read.tensors import (
    EMBEDDING,
    FLOAT_TYPES,
    HEAD,
    MTP,
    NORM,
    SCORE,
    VISION,
    Header,
    mention_skipped,
    part_of,
    same_values,
    text_model_only,
    unstacked,
    without_prefix,
)
from qwen_export.read.vision_config import read_vision
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task

_log = logging.getLogger("qwen_export")


class Checkpoint:
    """Its tensors read as floats, with any adapter merged in. With no `task`, its files decide.

    `kept` names the parts beside the text model that will be asked for.
    """

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        adapter: str | None = None,
        task: Task | None = None,
        yarn: float | None = None,
        kept: Collection[str] = (),
    ) -> None:
        located, adapter_file = locate(source, revision, adapter)
        adapter_folder = adapter_file.parent if adapter_file else None
        self.source, self.folder, self.adapter_file = located, located.folder, adapter_file
        self.adapter_folder, self.folders = adapter_folder, [*filter(None, [adapter_folder]), self.folder]
        config, self.scheme = read_config(self.folder / "config.json", yarn), read_scheme(self.folder)
        headers, self.rounding = located.headers(), Rounding(self.scheme.method) if self.scheme else located.rounding
        if lora := next((entry for key, entry in headers.items() if ".lora_" in key), None):
            raise InputError(f"{lora.file}: {lora.key} belongs to a LoRA adapter; save that apart, and pass --adapter")
        has_other_parts = config.family not in ("llama", "qwen2", "qwen3")
        named = without_prefix(text_model_only(headers) if has_other_parts else headers)
        mention_skipped(headers if has_other_parts else {}, kept)
        self._headers, self.entries = headers, self._as_floats(named)
        if config.tied:  # either name may hold the one table
            for name, other in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
                if other in self.entries:
                    self.entries.setdefault(name, self.entries[other])
        self._base_entries = self.entries
        if lora_adapter := adapter_file and Adapter(adapter_file, text_only=has_other_parts):
            _check_left_out(lora_adapter, kept)
            self.entries = lora_adapter.apply(self.entries, config.tied)
            config = replace(config, vocab_size=lora_adapter.vocab_size or config.vocab_size)
        self.config = replace(config, task=task or infer_task(self.folders, self.entries))
        if lora_adapter and not task and (own := lora_adapter.settings.task) not in (None, self.config.task):
            _log.warning(
                "%s: its task_type says that it was trained to %s; if so, pass --task %s", adapter_folder, own, own
            )
        self._check_against(self._expected_shapes())
        if VISION in kept and located.scratch:
            raise InputError(f"{located.path}: holds no vision tower; for images, export the original checkpoint")
        if VISION in kept:
            self.config = replace(self.config, vision=read_vision(self.folders, self.config))
        # As in transformers, a stored head that differs from the embedding is used, whatever the config says.
        self.tied = self.config.task != Task.GENERATE or same_values(self.entries[HEAD], self.entries[EMBEDDING])

    @property
    def _place(self) -> Path:
        """For a message. The folder of a source that has none is only scratch."""
        return self.source.path if self.source.scratch else self.folder

    def has(self, part: str) -> bool:
        return bool(part_of(self._headers, part))

    def without_adapter(self) -> "Checkpoint":
        base = copy.copy(self)
        base.entries = self._base_entries
        return base

    def part(self, kind: str, config: Config, expected: dict[str, Shape]) -> "Checkpoint":
        """The tensors of a vision tower or an MTP head, as a checkpoint of their own."""
        part = copy.copy(self)
        part.config, part.entries = config, self._as_floats(part_of(self._headers, kind))
        if not part.entries:
            raise InputError(f"{self._place}: has no {kind} tensors; some fine-tunes and conversions leave them out")
        part._check_against(expected)
        return part

    def stages(self) -> Iterator[Stage]:
        """The weights under the model's own names, in their stored type, with QKV and gate/up packed."""
        yield Stage("embedding", {"table": self.read(EMBEDDING)})
        yield from map(self.layer, range(self.config.layers))
        yield self.head()

    def layer(self, index: int) -> Stage:
        table = layer_table(self.config, index)
        return Stage(f"layers.{index}", {name: self.join(table[name], f"layers.{index}.") for name in table}, index)

    def head(self) -> Stage:
        weights = {"norm": self.join(gain(self.config, "norm", self.config.hidden_size))}
        if self.config.task == Task.GENERATE:
            weights["table"] = self.read(HEAD)
        elif self.config.task == Task.RERANK:
            rows = (self.read(SCORE) if SCORE in self.entries else self.read(HEAD)[answer_ids(self.folders)]).float()
            weights["score"] = rows[0] if len(rows) == 1 else rows[1] - rows[0]
        return Stage("head", weights)

    def read(self, name: str) -> Tensor:
        """One tensor, by its name in the checkpoint less any prefix."""
        entry = self.entries[name]
        tensor = entry.load()
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise InputError(f"{entry.file}: {entry.key} has non-finite values (NaN or infinity); the file is damaged")
        return tensor

    def join(self, entry: Entry, prefix: str = "") -> Tensor:
        return entry.join([self.read(prefix + part) for part in entry.parts])

    def _expected_shapes(self) -> dict[str, Shape]:
        config = self.config
        table = (config.vocab_size, config.hidden_size)
        expected: dict[str, Shape] = {EMBEDDING: table, NORM: (config.hidden_size,)}
        if SCORE in self.entries:
            if config.task != Task.RERANK or self.entries[SCORE].shape[0] > 2:
                raise InputError(f"{self._place}: a classifier, which is exported only as a reranker of 1 or 2 labels")
            expected[SCORE] = (self.entries[SCORE].shape[0], config.hidden_size)
        if HEAD in self.entries or (config.task != Task.EMBED and SCORE not in expected):
            expected[HEAD] = table
        for layer in range(config.layers):
            for weight in layer_table(config, layer).values():
                expected |= {f"layers.{layer}.{part}": shape for part, shape in weight.parts.items()}
        return expected

    def _as_floats(self, named: dict[str, Header]) -> dict[str, Header]:
        return unstacked(gather_quantized(named, self.scheme) if self.scheme else named)

    def _check_against(self, expected: dict[str, Shape]) -> None:
        for name, entry in self.entries.items():
            if entry.dtype not in FLOAT_TYPES:
                raise InputError(
                    f"{entry.file}: {entry.key} is {entry.dtype}, and no quantization_config in config.json explains it"
                )
            if name in expected and entry.shape != expected[name]:
                raise InputError(
                    f"{entry.file}: {entry.key} has shape {list(entry.shape)}, "
                    f"but config.json calls for {list(expected[name])}"
                )
        missing = [name for name in expected if name not in self.entries]
        extra = [entry.key for name, entry in self.entries.items() if name not in expected and not self._is_idle(name)]
        faults = [f"{label}: {_some(names)}" for label, names in (("missing", missing), ("unexpected", extra)) if names]
        if faults:
            hint = " (tie_word_embeddings is not true)" if missing == [HEAD] else ""
            raise InputError(f"{self._place}: the tensors do not match config.json; {'; '.join(faults)}{hint}")

    def _is_idle(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for a matrix that has none."""
        matrix = self.entries.get(name.removesuffix("bias") + "weight")
        return name.endswith(".bias") and self.scheme is not None and matrix is not None and not self.read(name).any()


def _check_left_out(adapter: Adapter, kept: Collection[str]) -> None:
    for kind in (VISION, MTP):
        if trained := list(part_of(adapter.left_out, kind).values()):
            if kind in kept:
                raise InputError(
                    f"{trained[0].file}: has {kind} tensors, which are not merged here; merge it with peft"
                )
            _log.warning("the adapter's %d %s tensors are skipped; only the text model is exported", len(trained), kind)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
