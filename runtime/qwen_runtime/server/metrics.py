"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qwen_runtime.engine.request import Request
from qwen_runtime.engine.scheduler import Scheduler


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.refusals = Counter("qwen_onnx_errors", "Answers that were errors", ["status"], registry=registry)
        self._requests = Counter("qwen_onnx_requests", "Generations that ended", ["finish_reason"], registry=registry)
        self._tokens = Counter("qwen_onnx_tokens", "Tokens: prompt, cached or generated", ["kind"], registry=registry)
        self._first_token = Histogram("qwen_onnx_first_token_seconds", "From arrival to first token", registry=registry)
        Gauge("qwen_onnx_running", "Requests in a slot", registry=registry).set_function(lambda: scheduler.running)
        Gauge("qwen_onnx_waiting", "Requests in the queue", registry=registry).set_function(
            lambda: len(scheduler.waiting)
        )

    def count(self, request: Request, arrived_at: float) -> None:
        self._requests.labels(request.finish_reason).inc()
        if generated := len(request.generated):
            self._tokens.labels("prompt").inc(request.prompt_tokens)
            self._tokens.labels("cached").inc(request.cached_tokens)
            self._tokens.labels("generated").inc(generated)
            self._first_token.observe(request.first_token_at - arrived_at)
