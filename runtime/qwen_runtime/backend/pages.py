"""Which page of the pool holds which tokens, and who uses it. Touches no tensors.

Pages form a tree: a page's keys and values follow from its own tokens and its ancestors', so every sequence that
begins with those can share it. Only a full page is shared. One that nobody uses stays until its room is needed.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from qwen_runtime.backend.base import common_prefix
from qwen_runtime.format.contract import PAGE_TOKENS


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)
    parent: "Page | None" = None  # set with the first token
    children: list["Page"] = field(default_factory=list)


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.wanted = size  # past this many, an idle page is taken before one that was never touched
        self.touched = 0
        self._root = Page(-1)
        self._free: list[int] = []
        # Oldest first. A page is released after its children, so the oldest has none.
        self._idle: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self._free) + len(self._idle)

    def match(self, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages of the longest cached prefix, and its length. The last page may go on with other tokens."""
        path, length = [self._root], 0
        while length % PAGE_TOKENS == 0 and (wanted := tokens[length : length + PAGE_TOKENS]) and path[-1].children:
            best = max(path[-1].children, key=lambda child: common_prefix(child.tokens, wanted))
            if not (shared := common_prefix(best.tokens, wanted)):
                break
            path.append(best)
            length += shared
        return path[1:], length

    def hold(self, page: Page) -> None:
        page.users += 1
        self._idle.pop(page, None)

    def take(self) -> Page:
        """An empty page. One must be available."""
        if not self._free and self._idle and self.touched >= min(self.wanted, self.size):
            self._discard(self._idle.popitem(last=False)[0])
        if self._free:
            return Page(self._free.pop())
        assert self.touched < self.size
        self.touched += 1
        return Page(self.touched - 1)

    def record(self, pages: list[Page], start: int, tokens: list[int]) -> None:
        """Note what a sequence has written from `start` on. A page that fills up and has a twin is swapped for it."""
        while tokens:
            index, room = start // PAGE_TOKENS, PAGE_TOKENS - start % PAGE_TOKENS
            page = pages[index]
            if page.parent is None:
                page.parent = pages[index - 1] if index else self._root
                page.parent.children.append(page)
            page.tokens += tokens[:room]
            start, tokens = start + room, tokens[room:]
            if len(page.tokens) == PAGE_TOKENS and (twin := self._covering(page)):
                self.hold(twin)
                self._discard(page)
                pages[index] = twin

    def release(self, pages: list[Page], forget: bool) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users > 0:
                continue
            if page.children or not (forget or page.parent is None or self._covering(page)):
                self._idle[page] = None
            else:
                self._discard(page)

    def _covering(self, page: Page) -> Page | None:
        """Another page that holds all that this one does."""
        assert page.parent is not None
        others = (other for other in page.parent.children if other is not page)
        return next((other for other in others if other.tokens[: len(page.tokens)] == page.tokens), None)

    def _discard(self, page: Page) -> None:
        if page.parent is not None:
            page.parent.children.remove(page)
        self._free.append(page.number)
