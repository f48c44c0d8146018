"""The native kernels: any spans in one pass, over pages that all sequences share."""

from pathlib import Path

from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.disk import DiskCache
from qwen_runtime.cache.entries import DEFAULT_BYTES, Entries
from qwen_runtime.format.contract import CACHE_TYPES, Metadata
from qwen_runtime.format.modelfile import graph_extent, map_file, weights_path
from qwen_runtime.runners.base import Ability, Output, Pace, Runner, Shortlist, Span, Want, rows_of
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.native.session import NativeSession
from qwen_runtime.runners.native.store import TAIL_ROOM, NativeStore
from qwen_runtime.runners.pacing import Pacer

# What fp32 files say that were exported before the kernels could run them.
_ONCE_INTEGERS_ONLY = "they run exports made with an integer --precision, for the CPU, with the fused graph"


class NativeRunner(Runner):
    kernels, devices, abilities = "native", ("cpu",), frozenset(Ability)
    store: NativeStore
    session: NativeSession

    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        self.metadata, self._pacer, weights = metadata, Pacer(), map_file(weights_path(path, metadata))
        self.store = NativeStore(metadata, asked.cache_type or metadata.native_cache_type, asked.budget, weights)
        entries = Entries(Path(asked.cache_dir), asked.cache_dir_bytes or DEFAULT_BYTES) if asked.cache_dir else None
        self.session = NativeSession(metadata, asked, self.store, weights)
        self.cache = DiskCache(self.store, entries) if entries else Cache(self.store)

    @classmethod
    def cache_types(cls, metadata: Metadata) -> tuple[str, ...]:
        return (metadata.native_cache_type, *CACHE_TYPES)

    @classmethod
    def is_meant_for(cls, metadata: Metadata) -> bool:
        """So is an older file, if exporting it again would give it a native graph."""
        is_their_kind = (metadata.device, metadata.graph, metadata.cache_type) == ("cpu", "fused", "float32")
        return is_their_kind and metadata.stock_only in ("", _ONCE_INTEGERS_ONLY)

    @classmethod
    def why_not(cls, path: Path, metadata: Metadata, device: str, is_optional: bool = False) -> str:
        if not cls.is_meant_for(metadata):
            return metadata.stock_only or "they run exports for the CPU with the fused graph"
        if not metadata.native_graph:
            return "this file is older than they are; export it again"
        if not metadata.data_file:
            with map_file(path) as buffer:
                if graph_extent(buffer)[1] != metadata.graph_end:
                    return "another tool has rewritten this file since its export"
        if reason := library.why_unusable():
            return reason
        if is_optional and library.instruction_set() == "scalar":
            return "they are fast only on processors with AVX2, or with Arm's dot product"
        return ""

    def pace(self, decoding: int) -> Pace:
        pace = self._pacer.pace(decoding)
        return pace._replace(longest_draft=TAIL_ROOM) if self.store.state_count else pace

    def forward(self, spans: list[Span]) -> list[Output]:
        before = self.session.busy_seconds
        logits, *others = self.session.run(spans)
        self._pacer.observe_step(self.session.busy_seconds - before, spans)
        outputs, row, token = [], 0, 0
        for span in spans:
            rows, tokens = slice(row, row + span.rows), slice(token, token + len(span.tokens))
            row, token = rows.stop, tokens.stop
            shortlists = hidden = None
            if span.wants is Want.SHORTLIST:
                best, scores, bounds = others[:3]
                shortlists = list(map(Shortlist, best[rows].tolist(), scores[rows].tolist(), bounds[rows, 0].tolist()))
            if span.wants_hidden:
                hidden = others[3][rows if self.session.is_mtp_head else tokens]
            outputs.append(Output(rows_of(logits[rows], shortlists), hidden))
        return outputs
