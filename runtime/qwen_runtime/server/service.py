"""What all requests share: the models, the queue and the thread that steps them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from qwen_runtime.engine.driver import Driver
from qwen_runtime.format.adapter_file import read_header
from qwen_runtime.format.contract import Task
from qwen_runtime.format.integrity import weights_id
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata, weights_path
from qwen_runtime.hub.find import find_model
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.admission import Admission
from qwen_runtime.server.metrics import Metrics
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.request_log import Notes
from qwen_runtime.server.settings import BODY_BYTES, BODY_BYTES_WITH_IMAGES, STOCK_CONTEXT, Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._several = settings, len(settings.paths) > 1
        self._aliases = settings.aliases
        self._weight_bytes = sum(map(_weight_bytes, settings.paths.values()))
        self._bases = {name: self._load(path, asked) for name, (path, asked) in _loadings(settings).items()}
        self.models = self._bases | {
            name: base.adapted(name) for base in self._bases.values() for name in base.adapters
        }
        sees = any(model.metadata.vision for model in self._bases.values())
        self.max_body_bytes = settings.max_body_bytes or (BODY_BYTES_WITH_IMAGES if sees else BODY_BYTES)
        self.driver = Driver()
        self.metrics = Metrics({name: model.engine for name, model in self._bases.items()})
        self.notes = Notes()
        self.admission = Admission(settings.slots + settings.max_queue, self.max_body_bytes)
        self.preparers = ThreadPoolExecutor(self.admission.places)  # so that none waits for another's preparation

    def choose(self, name: str | None, task: Task | None = None) -> str:
        """A lone model answers to any name, unless it was given one or has adapters."""
        if name is None or not (len(self.models) > 1 or self.settings.model_name):
            fitting = [own for own, model in self.models.items() if model.metadata.task == task]
            return (fitting or list(self.models))[0]
        return self.check_name(name)

    def check_name(self, name: str) -> str:
        """Our own for it."""
        if name in self.models:
            return name
        for pattern, own in self._aliases.items():
            if name == pattern or fnmatchcase(name, pattern):
                return own
        words = f"there is no model {name!r:.200}; this server has {', '.join(map(repr, self.models))}"
        raise Problem(404, f"{words}, and --alias adds names", "model", "model_not_found")

    def describe(self) -> str:
        models = "; ".join(
            f"{name}: a context of {_context(model)}, {self.settings.slots} slots, "
            f"up to {model.engine.runner.store.size >> 20} MiB of cache, {model.info.kernels} kernels"
            + "".join(f", the adapter {adapter}" for adapter in model.adapters)
            for name, model in self._bases.items()
        )
        store = next(iter(self._bases.values())).engine.runner.store
        return f"serving {models}; the budget for caches is {store.budget.total(store.memory_bytes()) >> 20} MiB"

    def report(self, error: BaseException, model: str) -> Problem:
        problem = Problem.of(error)
        self.metrics.errors.labels(model, problem.status).inc()
        return problem

    def _load(self, path: Path, settings: Settings) -> LoadedModel:
        metadata = read_metadata(find_graph(path))
        context = settings.context
        if context is not None and self._several:
            context = min(context, metadata.max_positions)
        shared = replace(settings, models=len(self.settings.paths), weight_bytes=self._weight_bytes)
        asked = replace(shared, context=context, stock_context=STOCK_CONTEXT)
        model = LoadedModel(path, asked, settings.chat_template if metadata.task == Task.GENERATE else None)
        model.engine.preallocate()
        return model


def _loadings(settings: Settings) -> dict[str, tuple[Path, Settings]]:
    """Of several models, each takes its own adapters. Generators take the cache folder, and the first the draft."""
    files = {name: read_metadata(find_graph(path)) for name, path in settings.paths.items()}
    first = next((name for name, metadata in files.items() if metadata.task == Task.GENERATE), next(iter(files)))
    adapters, owners = settings.adapters or {}, dict[str, str]()
    for name, path in reversed(settings.paths.items()) if adapters else ():
        owners |= dict.fromkeys([files[name].data_id, weights_id(find_graph(path), files[name])], name)
    bases = {name: owners.get(read_header(Path(adapters[name])).base, first) for name in settings.names[len(files) :]}
    loadings = {}
    for name, path in settings.paths.items():
        draft = find_model(settings.draft).path if settings.draft and name == first else None
        own = replace(settings, draft=draft, adapters={each: adapters[each] for each in bases if bases[each] == name})
        is_cached = name == first or files[name].task == Task.GENERATE
        loadings[name] = path, own if is_cached else replace(own, cache_dir=None, cache_dir_bytes=None)
    return loadings


def _weight_bytes(path: Path) -> int:
    metadata = read_metadata(graph := find_graph(path))
    check_data_file(graph, metadata)
    return weights_path(graph, metadata).stat().st_size


def _context(model: LoadedModel) -> str:
    most = model.metadata.max_positions
    return f"{model.context} tokens" + (f" (the model allows {most})" if model.context < most else "")
