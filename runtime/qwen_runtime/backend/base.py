"""The seam between the engine and the kernels: a step is a list of spans, and each gets an output."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.backend.session import Session
from qwen_runtime.backend.sight import Sight
from qwen_runtime.cache.base import Place
from qwen_runtime.cache.cache import Cache
from qwen_runtime.errors import QwenOnnxError

Floats = NDArray[np.float32]
NO_DRAFTS = math.inf


class Kind(Enum):
    PROMPT = auto()  # tokens that were given: a prompt, or a text to score or embed
    DECODE = auto()  # the latest token, after any that a recurrent state has yet to take in
    GUESSES = auto()  # the latest token, and a draft of the next ones


class Want(Enum):
    LOGITS = auto()  # which for an embedder are its last hidden states
    SHORTLIST = auto()  # if the runner can make one; the logits may be fetched after all


class Adapter(NamedTuple):
    offset: int  # among those that are loaded
    salt: bytes  # stands for its weights


class Span(NamedTuple):
    """New tokens of one sequence."""

    kind: Kind
    place: Place
    tokens: list[int]
    rows: int  # output is wanted after this many of the last
    wants: Want = Want.LOGITS
    adapter: Adapter | None = None
    sight: Sight | None = None
    hidden: Floats | None = None  # for an MTP head: the state that each token followed
    hidden_to: Callable[[int, Floats], None] | None = None  # is given the span's start, and the states that it gave


class Shortlist(NamedTuple):
    """The likeliest tokens of a row of logits, best first."""

    ids: list[int]
    logits: list[float]
    bound: float  # no other token's logit is higher; NaN if any logit is not finite


class Row(NamedTuple):
    """What follows one token. Its logits are fetched on demand, until the next step, and may be overwritten."""

    logits: Callable[[], Floats]
    shortlist: Shortlist | None = None


Output = list[Row]


class Pace(NamedTuple):
    """What a step may hold beside one token of each sequence that is decoding."""

    prompts: int
    prompt_tokens: int  # over all of those prompts
    draft_cost: float  # of checking one guess, as a share of what a sure token costs
    step_seconds: float = 0  # with no guesses; 0 if that is not known
    longest_draft: int = sys.maxsize


class Runner(ABC):
    """Runs steps, one at a time. It makes the cache that suits its memory, and leaves the use of that to the engine."""

    kernels: str
    session: Session
    cache: Cache
    adapters: Mapping[str, Adapter] = MappingProxyType({})

    @abstractmethod
    def pace(self, decoding: int) -> Pace: ...

    @abstractmethod
    def forward(self, spans: list[Span]) -> list[Output]:
        """A sequence has one span at most."""


class ExtraInputs(ABC):
    """Inputs that only some graphs have."""

    def added_to(self, graph: bytes) -> bytes:
        """If the file's own lacks them."""
        return graph

    @abstractmethod
    def feeds(self, spans: list[Span]) -> dict[str, Any]: ...


def output_of(logits: Floats, shortlists: list[Shortlist] | None = None) -> Output:
    """For rows that are on the host already."""
    return [Row(row.view, shortlists[index] if shortlists else None) for index, row in enumerate(logits)]


def check_finite(logits: Floats) -> None:
    # argmax finds a NaN too.
    if not (math.isfinite(logits.item(logits.argmax())) and math.isfinite(logits.item(logits.argmin()))):
        raise QwenOnnxError(
            "the model gave non-finite logits (NaN or infinity): its weights are damaged, "
            "or it overflows fp16 and needs --cache-type fp32, or an export in bf16 or fp32"
        )
