"""What all requests share: the models, the queue and the thread that steps them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from qwen_runtime.engine.driver import Driver
from qwen_runtime.format.contract import Task
from qwen_runtime.format.modelfile import find_graph, read_metadata
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.metrics import Metrics
from qwen_runtime.server.problems import Problem
from qwen_runtime.server.settings import DEFAULT_CONTEXT, Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._several = settings, len(settings.paths) > 1
        self.models = {name: self._load(path) for name, path in settings.paths.items()}
        self.driver = Driver()
        self.metrics = Metrics([model.engine for model in self.models.values()])
        self.limit = settings.slots + settings.max_queue
        self.admitted = 0
        self.preparers = ThreadPoolExecutor(self.limit)  # so that no request waits for another's preparation

    def choose(self, name: str | None, task: Task | None = None) -> str:
        """A lone model answers to any name, unless it was given one."""
        if name is None or not (self._several or self.settings.model_name):
            fitting = [own for own, model in self.models.items() if model.metadata.task == task]
            return (fitting or list(self.models))[0]
        return self.check_name(name)

    def check_name(self, name: str) -> str:
        if name not in self.models:
            words = f"there is no model {name!r:.200}; this server has {', '.join(map(repr, self.models))}"
            raise Problem(404, words, "model", "model_not_found")
        return name

    def describe(self) -> str:
        return "serving " + "; ".join(
            f"{name}: {self.settings.slots} slots of {model.context} tokens, "
            f"{model.engine.runner.session.cache_bytes >> 20} MiB of cache, {model.info.kernels} kernels"
            for name, model in self.models.items()
        )

    def report(self, error: BaseException) -> Problem:
        problem = Problem.of(error)
        self.metrics.refusals.labels(problem.status).inc()
        return problem

    def _load(self, path: Path) -> LoadedModel:
        settings, metadata = self.settings, read_metadata(find_graph(path))
        context = DEFAULT_CONTEXT if settings.context is None else settings.context
        if settings.context is None or self._several:
            context = min(context, metadata.max_positions)
        asked = replace(settings, context=context, models=len(settings.paths))
        model = LoadedModel(path, asked, settings.chat_template if metadata.task == Task.GENERATE else None)
        model.engine.preallocate()
        return model
