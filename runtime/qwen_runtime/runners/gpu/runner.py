"""CUDA and WebGPU: any spans in one pass, over pages that all sequences share."""

import math
import time
from functools import partial
from pathlib import Path

from qwen_runtime.cache.cache import Cache
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import weights_path
from qwen_runtime.runners.base import Ability, Floats, Output, Pace, Row, Runner, Shortlist, Span, Want
from qwen_runtime.runners.gpu.packing import Packer
from qwen_runtime.runners.gpu.probes import first_failure
from qwen_runtime.runners.gpu.providers import PROVIDERS
from qwen_runtime.runners.gpu.session import GpuSession
from qwen_runtime.runners.gpu.store import GpuStore
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.pacing import Pacer


class GpuRunner(Runner):
    kernels, devices, abilities = "gpu", tuple(PROVIDERS), frozenset({Ability.DRAFT, Ability.NATIVE_TOWER})
    store: GpuStore
    session: GpuSession

    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        self.metadata, self._pacer, self.session = metadata, Pacer(), GpuSession(path, metadata, asked)
        self.store = GpuStore(metadata, asked, weights_path(path, metadata).stat().st_size)
        self._packer = Packer(metadata, PROVIDERS[str(asked.device)], self.store)
        try:
            failure = first_failure(self.forward, self.store, metadata)
        except QwenOnnxError as error:
            raise QwenOnnxError(f"{path}: {self.session.gpu_name} cannot run this model: {error}") from error
        if failure:
            raise QwenOnnxError(
                f"{path}: {self.session.gpu_name} gives wrong results for this model: {failure}. Use --device cpu"
            )
        self.cache, self._pacer = Cache(self.store), Pacer()  # the probes' times include compiling

    @classmethod
    def cache_types(cls, metadata: Metadata) -> tuple[str, ...]:
        return ("fp16",)

    @classmethod
    def why_not(cls, path: Path, metadata: Metadata, device: str, is_optional: bool = False) -> str:
        if metadata.gpu_graph:
            return ""
        if metadata.compact or metadata.graph == "portable":
            flag = "--compact" if metadata.compact else "--graph portable"
            return f"a file made with {flag} has no graph for a GPU; export it again without that"
        return "this file is older than the graph for GPUs; export it again"

    def pace(self, decoding: int) -> Pace:
        return self._pacer.pace(decoding)

    def forward(self, spans: list[Span]) -> list[Output]:
        started = time.perf_counter()
        step = self.session.run(self._packer.feeds(spans), self.store, self._packer.may_capture(spans))
        outputs, first = [], 0
        for span in spans:
            rows, first = range(first, first + span.rows), first + span.rows
            lists = [_shortlist(step.shortlists[row]) if span.wants is Want.SHORTLIST else None for row in rows]
            outputs.append(Output([Row(partial(step.logits, row), own) for row, own in zip(rows, lists, strict=True)]))
        self._pacer.observe_step(time.perf_counter() - started, spans)
        return outputs


def _shortlist(row: Floats) -> Shortlist:
    *both, total = row.tolist()
    logits, ids = both[: len(both) // 2], both[len(both) // 2 :]
    return Shortlist(list(map(int, ids)), logits, logits[-1] if math.isfinite(total) else math.nan)
