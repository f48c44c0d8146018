"""The cache as the engine sees it: open, place, commit, close."""

from collections.abc import Iterable

from qwen_runtime.cache.base import Claim, Keeper, Place, Pool, chain, salted


class Cache:
    """`salt` names whatever the contents follow from, other than tokens."""

    def __init__(self, salt: str, pool: Pool, keepers: Iterable[Keeper] = ()) -> None:
        self.pool = pool
        self._salt, self._keepers = chain(salt.encode(), []), list(keepers)

    def open(
        self, tokens: list[int], max_length: int, reuse: int = 0, marks: Iterable[int] = (), salt: bytes = b""
    ) -> Claim | None:
        """Room for these tokens, of which up to `reuse` may be there already. None means not until another closes.

        It shares nothing with a claim of another `salt`.
        """
        if any(keeper.is_full for keeper in self._keepers):
            return None
        claim = Claim(salted(self._salt, salt), max_length, sorted(marks))

        def resumable(length: int) -> int:
            least = min((keeper.resumable(claim, tokens, length) for keeper in self._keepers), default=length)
            return length if least == length else resumable(least)

        if (found := self.pool.open(claim, tokens, reuse, resumable)) is None:
            return None
        for keeper in self._keepers:
            keeper.open(claim, tokens, found)
        return claim

    def grow(self, claim: Claim, length: int) -> bool:
        """False means not until another closes."""
        return self.pool.grow(claim, length)

    def place(self, claim: Claim) -> Place:
        """For its next span. Running that changes nothing that the cache relies on, until it is committed."""
        place = Place(len(claim.tokens), [page.number for page in claim.pages])
        for keeper in self._keepers:
            place = keeper.place(claim, place)
        return place

    def commit(self, claim: Claim, span: list[int], unwanted: int = 0) -> None:
        """Keep its last span, but for some tokens at the end. If a keeper cannot undo those, none is kept."""
        if unwanted and not all(keeper.cut(claim, unwanted) for keeper in self._keepers):
            return
        tokens = span[: len(span) - unwanted]
        self.pool.commit(claim, tokens)
        claim.tokens += tokens
        for keeper in self._keepers:
            keeper.commit(claim)

    def close(self, claim: Claim, keep: int = 0) -> None:
        """Its first `keep` tokens stay on offer to later sequences."""
        self.pool.close(claim, keep)
        for keeper in self._keepers:
            keeper.close(claim, keep)

    def recover(self) -> None:
        """After an exception anywhere in the calls above. Every claim is void, and what was on offer stays."""
        self.pool.recover()
        for keeper in self._keepers:
            keeper.recover()
