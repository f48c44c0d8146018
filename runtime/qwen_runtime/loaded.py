"""An export in memory, with its engine. Model, the server and the commands build on it."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from qwen_runtime.engine.constraint import Grammars
from qwen_runtime.engine.engine import Engine
from qwen_runtime.engine.head_drafts import HeadDrafts
from qwen_runtime.engine.model_drafts import ModelDrafts
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata, weights_path
from qwen_runtime.parts.adapters import load_adapters
from qwen_runtime.parts.drafter import Drafter
from qwen_runtime.parts.tower import Tower
from qwen_runtime.parts.viewer import Viewer
from qwen_runtime.runners.base import Ability, Adapter
from qwen_runtime.runners.choose import open_runner
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native.runner import NativeRunner
from qwen_runtime.system.watch import WeightsWatch
from qwen_runtime.text.chat import read_template
from qwen_runtime.text.images import ImageReader
from qwen_runtime.text.prompts import PromptEncoder

_USES = {
    Task.GENERATE: "generates text: use Model.generate, ort-generate or /v1/chat/completions",
    Task.EMBED: "makes embeddings: use Model.embed, ort-generate --batch or /v1/embeddings",
    Task.RERANK: "reranks documents: use Model.rerank, ort-generate --batch or /v1/rerank",
}

_log = logging.getLogger("qwen_runtime")


@dataclass(frozen=True)
class Info:
    """What a Model is, and how it runs."""

    kernels: str  # native, stock or gpu
    precision: str
    device: str
    context: int  # the longest sequence, in tokens
    cache_type: str
    task: str  # generate, embed or rerank
    vocab_size: int
    hidden_size: int  # the width of an embedding
    threads: int


class LoadedModel:
    default_adapter: str | None = None

    def __init__(
        self, path: Path, asked: Loading, chat_template: Path | str | None = None, opens_paths: bool = False
    ) -> None:
        """With `opens_paths`, a prompt may name an image's file. Never for a server's clients."""
        self.path = path = find_graph(path)
        metadata = read_metadata(path)
        if chat_template is not None:
            metadata = replace(metadata, chat_template=read_template(Path(chat_template)), tool_chat_template="")
        self.metadata, self.sampled_ids = metadata, metadata.sampled_ids or metadata.vocab_size
        check_data_file(path, metadata)
        asked.check(metadata)
        pool, self.adapters = load_adapters(asked.adapters or {}, path, metadata)
        weight_bytes = asked.weight_bytes or weights_path(path, metadata).stat().st_size
        asked = replace(asked, weight_bytes=weight_bytes, adapter_pool=pool)
        with ThreadPoolExecutor(1) as beside:  # a large tokenizer takes about as long to load as the weights
            encoder = beside.submit(PromptEncoder, metadata)
            self.engine = _open_engine(path, metadata, asked)
        runner, self.encoder = self.engine.runner, encoder.result()
        self.context = self.encoder.context = runner.store.context
        self.viewer = None
        if metadata.vision:
            native = Ability.NATIVE_TOWER in runner.abilities and not NativeRunner.why_not(path, metadata, "cpu")
            tower = Tower(path, metadata, asked, native)
            self.viewer = Viewer(tower, WeightsWatch(path, metadata))
            self.encoder.images = ImageReader(metadata, asked.image_tokens, opens_paths)
        self.grammars = Grammars(metadata, self.encoder)
        self.info = Info(
            kernels=runner.kernels,
            precision=metadata.precision,
            device=asked.device or metadata.device,
            context=self.context,
            cache_type=runner.store.cache_type,
            task=str(metadata.task),
            vocab_size=metadata.vocab_size,
            hidden_size=metadata.hidden_size,
            threads=runner.session.threads,
        )
        _log.info("loaded %s: %s", path, self.info)

    def adapted(self, name: str) -> "LoadedModel":
        """The same, for requests that take this adapter."""
        self.adapter(name)
        view = copy.copy(self)
        view.default_adapter = name
        return view

    def adapter(self, name: str | None) -> Adapter | None:
        loaded, name = self.adapters, self.default_adapter if name is None else name
        if name is not None and name not in loaded:
            raise InputError(
                f"there is no adapter {name!r:.60}; this model has {', '.join(map(repr, loaded)) or 'none'}"
            )
        return None if name is None else loaded[name]

    def close(self) -> None:
        self.engine.close()
        if self.viewer:
            self.viewer.wait()

    def check_task(self, task: Task) -> None:
        self.engine.check_process()
        if (own := self.metadata.task) != task:
            remedy = "" if own != Task.GENERATE else f", or export a model with --task {task}"
            raise InputError(f"{self.path.name} cannot {task}. It {_USES[own]}{remedy}")


def _open_engine(path: Path, metadata: Metadata, asked: Loading) -> Engine:
    drafter = Drafter(path, metadata, asked) if asked.draft or metadata.mtp_head_graph else None
    watch = WeightsWatch(path, metadata)
    try:
        with watch:
            runner = open_runner(path, *(drafter.beside() if drafter else (metadata, asked)))
    finally:
        watch.rest()
    proposer = None
    if drafter and drafter.ability in runner.abilities:
        proposer = (HeadDrafts if drafter.is_head else ModelDrafts)(runner, drafter)
    return Engine(runner, watch if runner.session.maps_weights else None, proposer)
