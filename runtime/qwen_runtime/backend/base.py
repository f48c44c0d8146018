"""The seam between the engine and the kernels: a step is a list of spans."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata

Floats = NDArray[np.float32]
NO_DRAFTS = math.inf


@dataclass(eq=False)
class Sequence:
    """A request's place in a backend's cache."""

    number: int
    cached: list[int] = field(default_factory=list)  # the ids whose keys and values are there
    pauses: list[int] = field(default_factory=list)  # lengths at which a span of its prompt should end


class Span(NamedTuple):
    """New tokens of one sequence."""

    sequence: Sequence
    start: int  # the first one's position
    tokens: list[int]
    rows: int  # logits are wanted after this many of the last


class Pace(NamedTuple):
    """What a step may hold beside one token of each sequence that is decoding."""

    prompts: int
    prompt_tokens: int  # over all of those prompts
    draft_cost: float  # of checking one guess, as a share of what a sure token costs


class Shortlist(NamedTuple):
    """The likeliest tokens of a row of logits, best first."""

    ids: list[int]
    logits: list[float]
    bound: float  # no other token's logit is higher; NaN if any logit is not finite


class Backend(ABC):
    """Owns a session and its cache. Not thread-safe: the engine runs one step at a time."""

    metadata: Metadata
    threads: int
    kernels: str
    cache_type: str
    maps_weights = True  # whether it goes on reading their file
    shares_running_prefixes = False  # whether a new sequence can start from what an open one has cached

    @property
    @abstractmethod
    def busy_seconds(self) -> float:
        """The time spent inside ONNX Runtime so far."""

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """What the cache may take at its present size."""

    @abstractmethod
    def end_profiling(self) -> Path:
        """The file of events, if the session was opened with a profile prefix."""

    @abstractmethod
    def preallocate(self) -> None:
        """Settle the cache's size now, and not request by request. Memory is still taken as it is used."""

    @abstractmethod
    def open(self, tokens: list[int], max_length: int, reuse: int) -> Sequence | None:
        """A sequence with room for these tokens, of which up to `reuse` may be cached already.

        None means that there is no room until another is closed.
        """

    def make_room(self, sequence: Sequence, length: int) -> bool:
        """Let the sequence grow to this length. False means not until another is closed."""
        return True

    @abstractmethod
    def pace(self, decoding: int) -> Pace: ...

    @abstractmethod
    def forward(self, spans: list[Span]) -> list[Floats]:
        """[rows, vocabulary] logits for each span, valid until the next call. A sequence has one span at most."""

    def shortlist(self, sequence: Sequence, row: int) -> Shortlist | None:
        """For a row of the sequence's last span, if the kernels make one."""
        return None

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        """Keep these, the first tokens of the sequence's last span. The rest will be overwritten.

        A recurrent model keeps a whole span or nothing, so `cached` may not grow.
        """
        sequence.cached += tokens

    @abstractmethod
    def close(self, sequence: Sequence, forget: bool = False) -> None:
        """What the sequence has cached stays on offer to later ones, unless it is to be forgotten."""


def common_prefix(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def check_finite(logits: Floats) -> None:
    # argmax finds a NaN too.
    if not (math.isfinite(logits.item(logits.argmax())) and math.isfinite(logits.item(logits.argmin()))):
        raise QwenOnnxError(
            "the model gave non-finite logits (NaN or infinity): its weights are damaged, "
            "or it overflows fp16 and needs --cache-type fp32, or an export in bf16 or fp32"
        )
