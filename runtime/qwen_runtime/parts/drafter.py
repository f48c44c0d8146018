"""What drafts for a model: a smaller export, or its own MTP head. Either is a second runner, with its own cache."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata, weights_path
from qwen_runtime.runners.base import Ability, Runner
from qwen_runtime.runners.choose import open_runner
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native.store import page_bytes
from qwen_runtime.system.watch import WeightsWatch


class Drafter:
    """Chosen before the model loads, since the two divide the cache's budget, and opened after."""

    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        self.is_head = asked.draft is None
        self.ability = Ability.MTP_HEAD if self.is_head else Ability.DRAFT  # that the runner needs for it
        if asked.draft is None:
            self._path, self._metadata = path, metadata.of_mtp_head()
        else:
            self._path = find_graph(Path(asked.draft))
            self._metadata = replace(read_metadata(self._path), mtp_head_graph="")
            check_data_file(self._path, self._metadata)
            _check_fit(self._path, self._metadata, path, metadata)
            own_bytes = weights_path(self._path, self._metadata).stat().st_size
            asked = replace(asked, weight_bytes=asked.weight_bytes + own_bytes)
        self.watch = WeightsWatch(self._path, self._metadata)
        self.watch.rest()
        own, other = (page_bytes(each, "fp16") for each in (self._metadata, metadata))
        self._share, self._target, self._asked = own / (own + other), metadata, asked

    def beside(self) -> tuple[Metadata, Loading]:
        """How to load the model that it drafts for."""
        graph = self._target.mtp_model_graph if self.is_head else self._target.native_graph
        return replace(self._target, native_graph=graph), replace(self._asked, share=1 - self._share)

    def open(self, kernels: str) -> Runner:
        asked = replace(
            self._asked,
            kernels=kernels,
            device=self._asked.device or self._target.device,
            share=self._share,
            context=None,
            draft=None,
        )
        asked = replace(asked, adapters=None, adapter_pool=None, cache_dir=None, profile_prefix=None)
        try:
            with self.watch:
                return open_runner(self._path, self._metadata, asked)
        finally:
            self.watch.rest()


def _check_fit(path: Path, metadata: Metadata, target_path: Path, target: Metadata) -> None:
    if metadata.task != Task.GENERATE:
        raise InputError(f"{path}: cannot draft, since it was made to {metadata.task}")
    is_same = (metadata.tokenizer or metadata.vocab_size) == (target.tokenizer or target.vocab_size)
    if not is_same and not (metadata.tokenizer and target.tokenizer and _vocabulary(metadata) == _vocabulary(target)):
        raise InputError(f"{path}: cannot draft for {target_path.name}, since it has another tokenizer")


def _vocabulary(metadata: Metadata) -> tuple[Any, ...]:
    tokenizer = json.loads(metadata.tokenizer)
    return tokenizer["model"].get("vocab"), {
        (each["id"], each["content"]) for each in tokenizer.get("added_tokens", [])
    }
