"""A pool of small pages that all sequences share.

A page's keys and values follow from its own tokens and all before them, which is what its key names. Every sequence
that begins with those can share it once it is full. One that nobody uses stays until its room is needed.
"""

from collections import OrderedDict
from collections.abc import Callable

from qwen_runtime.cache.base import Claim, Key, Page, Pool, common_prefix
from qwen_runtime.cache.store import PageStore

_SHORT_SEQUENCE = 512


class PagePool(Pool):
    def __init__(self, store: PageStore) -> None:
        self._store, self._slots, self._page_tokens = store, store.budget.slots, store.page_tokens
        # Past this many, idle pages go before untouched ones.
        self._wanted = store.page_count if store.budget.given else self._slots * store.pages_for(_SHORT_SEQUENCE)
        self._touched = self._claims = 0
        self._offered: dict[Key, list[Page]] = {}  # by what they come after
        self._idle: OrderedDict[Page, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self._store.page_count - self._touched + len(self._free) + len(self._idle)

    def occupancy(self) -> tuple[float, float]:
        return 1 - self.available / self._store.page_count, len(self._idle) / self._store.page_count

    def preallocate(self) -> None:
        self._wanted = self._store.page_count

    def open(self, claim: Claim, tokens: list[int], reuse: int, resumable: Callable[[int], int]) -> int | None:
        pages, found = self._match(claim.salt, tokens[:reuse])
        length = resumable(found)
        whole, rest = divmod(length, self._page_tokens)
        in_use = sum(page.users > 0 for page in pages[:whole])
        # A page is left for each sequence that runs already, or this one would be put back at once.
        if self._store.pages_for(len(tokens)) - in_use + self._claims > self.available:
            return None
        self._claims += 1
        self._expect(len(tokens))
        claim.tokens, claim.pages = tokens[:length], [self._hold(page) for page in pages[:whole]]
        if rest:
            claim.pages.append(self._continue(pages[whole], rest))
        self.grow(claim, len(tokens))
        return found

    def grow(self, claim: Claim, length: int) -> bool:
        if (missing := self._store.pages_for(length) - len(claim.pages)) > self.available:
            return False
        if missing > 0:
            self._expect(length)
            claim.pages += [self._take() for _ in range(missing)]
        return True

    def commit(self, claim: Claim, tokens: list[int]) -> None:
        """A page that fills up and has a twin is swapped for it."""
        index = len(claim.tokens) // self._page_tokens
        while tokens:
            page = claim.pages[index]
            room = self._page_tokens - len(page.tokens)
            if page.tokens:
                page.tokens += tokens[:room]
            else:
                self._offer(page, claim.pages[index - 1].key if index else claim.salt, tokens[:room])
            if len(page.tokens) == self._page_tokens and (twin := self._covering(page)):
                claim.pages[index] = self._hold(twin)
                self._discard(page)
            index, tokens = index + 1, tokens[room:]

    def close(self, claim: Claim, keep: int) -> None:
        self._claims -= 1
        for index, page in reversed(list(enumerate(claim.pages))):  # so that a page outlasts those after it
            page.users -= 1
            if page.users > 0:
                continue
            wanted = max(0, keep - index * self._page_tokens)
            if wanted < len(page.tokens) and page.key not in self._offered:
                page.tokens = page.tokens[:wanted]
            if page.tokens and not self._covering(page):
                self._idle[page] = None
            else:
                self._discard(page)

    def recover(self) -> None:
        pages = {page.number: page for pages in self._offered.values() for page in pages}
        for page in pages.values():
            page.users = 0
        still_idle = [page for page in self._idle if pages.get(page.number) is page]
        self._idle = OrderedDict.fromkeys([*still_idle, *reversed(pages.values())])
        self._free = [number for number in range(self._touched) if number not in pages]
        self._claims = 0

    def _expect(self, length: int) -> None:
        """Until its size is settled, the pool remembers a conversation for each slot, as long as the longest yet."""
        self._wanted = max(self._wanted, self._slots * (self._store.pages_for(length) + 1))

    def _match(self, key: Key, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages of the longest cached prefix, and its length. The last page may go on with other tokens."""
        pages, length = [], 0
        while length % self._page_tokens == 0 and (wanted := tokens[length : length + self._page_tokens]):
            alike = [page for page in self._offered.get(key, ()) if page.tokens[:1] == wanted[:1]]
            if not alike:
                break
            pages.append(best := max(alike, key=lambda page: common_prefix(page.tokens, wanted)))
            key, length = best.key, length + common_prefix(best.tokens, wanted)
        return pages, length

    def _continue(self, source: Page, count: int) -> Page:
        """Go on after a page's first tokens: in that page if nothing is lost by it, or else in a copy."""
        if source.users == 0 and len(source.tokens) == count:
            return self._hold(source)
        page = self._take()  # which may evict the source, but leaves its bytes
        self._store.copy(source.number, page.number, count)
        self._offer(page, source.after, source.tokens[:count])
        return page

    def _hold(self, page: Page) -> Page:
        page.users += 1
        self._idle.pop(page, None)
        return page

    def _take(self) -> Page:
        """An empty page. One must be available."""
        if not self._free and self._idle and self._touched >= min(self._wanted, self._store.page_count):
            self._discard(self._idle.popitem(last=False)[0])
        if self._free:
            return Page(self._free.pop(), users=1)
        self._touched += 1
        return Page(self._touched - 1, users=1)

    def _offer(self, page: Page, after: Key, tokens: list[int]) -> None:
        page.after, page.tokens = after, tokens
        self._offered.setdefault(after, []).append(page)

    def _covering(self, page: Page) -> Page | None:
        """Another page that holds all that this one does."""
        others = (other for other in self._offered[page.after] if other is not page)
        return next((other for other in others if other.tokens[: len(page.tokens)] == page.tokens), None)

    def _discard(self, page: Page) -> None:
        if page.after:
            self._offered[page.after].remove(page)
            if not self._offered[page.after]:
                del self._offered[page.after]
        self._free.append(page.number)
