"""What /metrics reports."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qwen_runtime.engine.engine import Engine
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.work import Work


class Metrics:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.refusals = Counter("qwen_onnx_errors", "Answers that were errors", ["status"], registry=registry)
        self._requests = Counter("qwen_onnx_requests", "Generations that ended", ["finish_reason"], registry=registry)
        self._tokens = Counter("qwen_onnx_tokens", "Tokens: prompt, cached or generated", ["kind"], registry=registry)
        self._first_token = Histogram("qwen_onnx_first_token_seconds", "From arrival to first token", registry=registry)

        def total(name: str, description: str, read: Callable[[Engine], int]) -> None:
            Gauge(f"qwen_onnx_{name}", description, registry=registry).set_function(lambda: sum(map(read, engines)))

        total("running", "Requests in a slot", lambda engine: len(engine.scheduler.running))
        total("waiting", "Requests in the queue", lambda engine: len(engine.scheduler.waiting))
        total("put_back", "Times that a full cache has paused a request", lambda engine: engine.scheduler.put_back)
        total("cache_bytes", "The most that the cache may take", lambda engine: engine.runner.session.cache_bytes)

    def count(self, request: Request, arrived_at: float) -> None:
        self._requests.labels(request.finish_reason).inc()
        if generated := len(request.generated):
            self._tokens.labels("prompt").inc(request.prompt_tokens)
            self._tokens.labels("cached").inc(request.cached_tokens)
            self._tokens.labels("generated").inc(generated)
            self._first_token.observe(request.first_token_at - arrived_at)

    def count_reading(self, reading: Work) -> None:
        self._tokens.labels("prompt").inc(reading.computed_tokens)
        self._tokens.labels("cached").inc(reading.cached_tokens)
