"""What /metrics reports, for each model."""

from collections import Counter as Tally
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qwen_runtime.engine.engine import Engine
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.work import Work

# Seconds. On a CPU, an agent's first prompt takes minutes.
_BUCKETS = (*Histogram.DEFAULT_BUCKETS[:-1], 20, 30, 60, 120, 300, 600, 1200)


class Metrics:
    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self.registry = registry = CollectorRegistry()
        self._totals = Tally[tuple[str, str]]()  # of tokens, by model and kind
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, label: str) -> Counter:
            return Counter(f"qwen_onnx_{name}", description, ["model", label], registry=registry)

        def seconds(name: str, description: str) -> Histogram:
            made = Histogram(f"qwen_onnx_{name}_seconds", description, ["model"], registry=registry, buckets=_BUCKETS)
            for model in engines:
                made.labels(model)
            return made

        def gauge(name: str, description: str, read: Callable[[str], float]) -> None:
            made = Gauge(f"qwen_onnx_{name}", description, ["model"], registry=registry)
            for model in engines:
                made.labels(model).set_function(partial(read, model))

        def occupancy(model: str) -> tuple[float, float]:
            return engines[model].runner.cache.pool.occupancy()

        self.errors = counter("errors", "Answers that were errors", "status")
        self._requests = counter("requests", "Generations, and requests to embed or score, that ended", "finish_reason")
        self._tokens = counter("tokens", "Tokens: prompt, cached or generated", "kind")
        self._queue = seconds("queue", "From joining the queue to getting a slot")
        self._first_token = seconds("first_token", "From arrival to first token")
        self._token = seconds("token", "A generation's mean time for each token after its first")
        gauge("running", "Requests in a slot", lambda model: len(engines[model].scheduler.running))
        gauge("waiting", "Requests in the queue", lambda model: len(engines[model].scheduler.waiting))
        gauge("put_back", "Pauses of a request for a full cache", lambda model: engines[model].scheduler.put_back)
        gauge("cache_bytes", "The most that it may take", lambda model: engines[model].runner.store.size)
        gauge("cache_held_ratio", "The share that running requests hold", lambda model: occupancy(model)[0])
        gauge("cache_kept_ratio", "The share that is kept for later requests", lambda model: occupancy(model)[1])
        gauge("cache_hit_ratio", "The share of all prompt tokens that were cached", self._hit_ratio)

    def count(self, model: str, request: Request, arrived_at: float, queued_at: float) -> None:
        self._count_end(model, request, queued_at)
        if generated := len(request.generated):
            self._count_tokens(model, prompt=request.prompt_tokens, cached=request.cached_tokens, generated=generated)
            self._first_token.labels(model).observe(request.first_token_at - arrived_at)
        if generated > 1:
            self._token.labels(model).observe((request.last_token_at - request.first_token_at) / (generated - 1))

    def count_readings(self, model: str, readings: Sequence[Work], queued_at: float) -> None:
        """Those of one request, which ends as its first unfinished one does."""
        self._count_end(model, min(readings, key=lambda reading: reading.finish_reason == "stop"), queued_at)
        for reading in readings:
            self._count_tokens(model, prompt=reading.computed_tokens, cached=reading.cached_tokens)

    def _count_end(self, model: str, work: Work, queued_at: float) -> None:
        self._requests.labels(model, work.finish_reason).inc()
        if work.started_at >= queued_at:  # or it never got a slot
            self._queue.labels(model).observe(work.started_at - queued_at)

    def _count_tokens(self, model: str, **counts: int) -> None:
        for kind, count in counts.items():
            self._tokens.labels(model, kind).inc(count)
            self._totals[model, kind] += count

    def _hit_ratio(self, model: str) -> float:
        return self._totals[model, "cached"] / max(1, self._totals[model, "prompt"])
