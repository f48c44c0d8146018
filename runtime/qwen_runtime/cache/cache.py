"""The cache as the engine sees it: open, place, commit, close."""

from collections.abc import Iterable

from qwen_runtime.cache.base import Claim, Place, Pool, chain, salted
from qwen_runtime.cache.pages import PagePool
from qwen_runtime.cache.slots import SlotPool
from qwen_runtime.cache.snapshots import Snapshots
from qwen_runtime.cache.store import PageStore, SlotStore


class Cache:
    def __init__(self, store: PageStore | SlotStore, identity: str = "") -> None:
        self.pool: Pool = PagePool(store) if isinstance(store, PageStore) else SlotPool(store)
        self._snapshots = Snapshots(store) if store.state_count else None
        self._root = chain(identity.encode(), [])

    def open(
        self, tokens: list[int], max_length: int, reuse: int = 0, marks: Iterable[int] = (), salt: bytes = b""
    ) -> Claim | None:
        """Room for these tokens, of which up to `reuse` may be there already. None means not until another closes.

        It shares nothing with a claim of another `salt`.
        """
        snapshots, claim = self._snapshots, Claim(salted(self._root, salt), max_length, sorted(marks))
        if snapshots and snapshots.is_full:
            return None

        def resumable(length: int) -> int:
            return snapshots.resumable(claim, tokens, length) if snapshots else length

        if (found := self.pool.open(claim, tokens, reuse, resumable)) is None:
            return None
        if snapshots:
            snapshots.open(claim, tokens, found)
        return claim

    def restore(self, claim: Claim) -> bool:
        """Bring in some more of a new claim's tokens from slower storage. True once there are no more."""
        return True

    def grow(self, claim: Claim, length: int) -> bool:
        """False means not until another closes."""
        return self.pool.grow(claim, length)

    def place(self, claim: Claim) -> Place:
        """For its next span. Running that changes nothing that the cache relies on, until it is committed."""
        states = self._snapshots.place(claim) if self._snapshots else None
        return Place(len(claim.tokens), [page.number for page in claim.pages], states)

    def commit(self, claim: Claim, span: list[int], unwanted: int = 0) -> None:
        """Keep its last span, but for some tokens at the end. If a recurrent state cannot undo those, none is kept."""
        if unwanted and self._snapshots and not self._snapshots.cut(claim, unwanted):
            return
        tokens = span[: len(span) - unwanted]
        self.pool.commit(claim, tokens)
        claim.tokens += tokens
        if self._snapshots:
            self._snapshots.commit(claim)

    def close(self, claim: Claim, keep: int = 0) -> None:
        """Its first `keep` tokens stay on offer to later sequences."""
        self.pool.close(claim, keep)
        if self._snapshots:
            self._snapshots.close(claim, keep)

    def recover(self) -> None:
        """After an exception anywhere in the calls above. Every claim is void, and what was on offer stays."""
        self.pool.recover()
        if self._snapshots:
            self._snapshots.recover()
