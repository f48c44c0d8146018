"""The cache's vocabulary, and what it asks of its parts.

Each part must be able to `recover` from an exception at any point. So what it has on offer is true at every moment: an
entry is withdrawn before its memory is written, and offered after. All else is derived from that.
"""

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

Key = bytes


def chain(before: Key, tokens: list[int]) -> Key:
    """Names these tokens after all that `before` names. A chain starts from a salt."""
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()


def salted(root: Key, salt: bytes) -> Key:
    """The start of another chain. Keyed, so that no salt can pass for tokens."""
    return hashlib.blake2b(salt, key=root, digest_size=16).digest()


def common_prefix(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(eq=False)
class Page:
    number: int  # in the store
    after: Key = b""  # the salt, or the key of the page before
    tokens: list[int] = field(default_factory=list)
    users: int = 0

    @property
    def key(self) -> Key:
        return chain(self.after, self.tokens)


@dataclass(eq=False)
class Claim:
    """One sequence's share of the cache."""

    salt: Key  # stands for all but the tokens that its contents follow from
    max_length: int
    marks: list[int]  # lengths at which its owner expects later sequences to part from it
    tokens: list[int] = field(default_factory=list)  # those that are cached
    pages: list[Page] = field(default_factory=list)
    pauses: list[int] = field(default_factory=list)  # lengths at which a span of its prompt should end


class Place(NamedTuple):
    """All that a runner is told of the cache: where a span finds its past, and leaves its own."""

    start: int  # the position of its first token
    pages: list[int]
    states: tuple[int, int] | None = None  # the recurrent state to read, and the one to write


class Pool(ABC):
    """Lays out the keys and values of all sequences in a store's pages."""

    shares_running_prefixes = True  # whether a new sequence can start from what an open one has cached

    @abstractmethod
    def occupancy(self) -> tuple[float, float]:
        """The shares of it that open sequences hold, and that are kept for later ones. Safe from any thread."""

    @abstractmethod
    def preallocate(self) -> None: ...

    @abstractmethod
    def open(self, claim: Claim, tokens: list[int], reuse: int, resumable: Callable[[int], int]) -> int | None:
        """Give it room for the tokens. Returns how many of the first `reuse` were found, or None if there is no room.

        It starts with `resumable(found)` of them.
        """

    def grow(self, claim: Claim, length: int) -> bool:
        return True

    @abstractmethod
    def commit(self, claim: Claim, tokens: list[int]) -> None:
        """These have been written after the claim's own."""

    @abstractmethod
    def close(self, claim: Claim, keep: int) -> None: ...

    @abstractmethod
    def recover(self) -> None: ...
