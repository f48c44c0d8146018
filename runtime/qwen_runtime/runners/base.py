"""The seam between the engine and the kernels: a step is a list of spans, and each gets an output."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.cache.base import Place
from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.store import Store
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.session import Session
from qwen_runtime.runners.sight import Sight

Floats = NDArray[np.float32]
NO_DRAFTS = math.inf


class Ability(StrEnum):
    """What only some runners can do, as a refusal names it."""

    ADAPTERS = "adapters"
    CACHE_DIR = "cache_dir"
    COMPACT = "a compact file"
    DRAFT = "draft"  # run a second model beside it
    MTP_HEAD = "an MTP head"  # without this, a file's head is left unused
    NATIVE_TOWER = "the native tower"  # without this, images go through the stock kernels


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
    wants_hidden: bool = False


class Shortlist(NamedTuple):
    """The likeliest tokens of a row of logits, best first."""

    ids: list[int]
    logits: list[float]
    bound: float  # no other token's logit is higher; NaN if any logit is not finite


class Row(NamedTuple):
    """What follows one token. Its logits are fetched on demand, until the next step, and may be overwritten."""

    logits: Callable[[], Floats]
    shortlist: Shortlist | None = None


class Output(NamedTuple):
    rows: list[Row]
    hidden: Floats | None = None  # if wanted: a model's state after each token, or an MTP head's after each row


class Pace(NamedTuple):
    """What a step may hold beside one token of each sequence that is decoding."""

    prompts: int
    prompt_tokens: int  # over all of those prompts
    draft_cost: float  # of checking one guess, as a share of what a sure token costs
    step_seconds: float = 0  # with no guesses; 0 if that is not known
    longest_draft: int = sys.maxsize


class Runner(ABC):
    """Runs steps, one at a time. Its store owns its memory, and the engine uses that through its cache."""

    kernels: ClassVar[str]  # its name
    devices: ClassVar[tuple[str, ...]]
    abilities: ClassVar[frozenset[Ability]] = frozenset()
    metadata: Metadata
    store: Store
    session: Session
    cache: Cache

    @abstractmethod
    def __init__(self, path: Path, metadata: Metadata, asked: Loading) -> None:
        """It is asked for nothing that it has not declared."""

    @classmethod
    @abstractmethod
    def cache_types(cls, metadata: Metadata) -> tuple[str, ...]:
        """Its default comes first."""

    @classmethod
    def is_meant_for(cls, metadata: Metadata) -> bool:
        """Whether users would expect it to run this file, and so are told if a slower one does."""
        return True

    @classmethod
    def why_not(cls, path: Path, metadata: Metadata, device: str, is_optional: bool = False) -> str:
        """Empty if it can run this file here. If it is optional, being slow here is a reason too."""
        return ""

    @abstractmethod
    def pace(self, decoding: int) -> Pace: ...

    @abstractmethod
    def forward(self, spans: list[Span]) -> list[Output]:
        """A sequence has one span at most."""


def rows_of(logits: Floats, shortlists: list[Shortlist] | None = None) -> list[Row]:
    """For rows that are on the host already."""
    return [Row(row.view, shortlists[index] if shortlists else None) for index, row in enumerate(logits)]


def check_finite(logits: Floats) -> None:
    # argmax finds a NaN too.
    if not (math.isfinite(logits.item(logits.argmax())) and math.isfinite(logits.item(logits.argmin()))):
        raise QwenOnnxError(
            "the model gave non-finite logits (NaN or infinity): its weights are damaged, "
            "or it overflows fp16 and needs --cache-type fp32, or an export in bf16 or fp32"
        )
