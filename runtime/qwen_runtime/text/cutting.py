"""The first or last ids of a text, as tokenizing all of it would give them, at the cost of what is kept."""

import re
from collections.abc import Callable

Tokenize = Callable[[str], list[int]]

_MARGIN = 256  # tokens beside a cut are not trusted: it changes its own word, and merges reach only a little way
_CHARACTERS_PER_TOKEN = 4  # a first guess
_SPACES = re.compile(r"\s*")
_WORD_END = re.compile(r"(?<=\w)\W")


def first_ids(tokenize: Tokenize, text: str, count: int) -> tuple[list[int], bool]:
    """More than `count`, if the text has more; and whether they are all."""
    size = (count + _MARGIN) * _CHARACTERS_PER_TOKEN
    while size < len(text):
        ids = tokenize(text[:size] + _rest_of_spaces(text, size))
        if len(ids) > count + _MARGIN:
            return ids[: count + 1], False
        size *= 2
    return tokenize(text), True


def last_ids(tokenize: Tokenize, text: str, count: int) -> tuple[list[int], bool]:
    """As first_ids. A word's tokens depend on where it begins, however long it is, so the cut is between words."""
    size = (count + _MARGIN) * _CHARACTERS_PER_TOKEN
    while size < len(text):
        if boundary := _WORD_END.search(text, len(text) - size):
            ids = tokenize(text[boundary.start() :])
            if len(ids) > count + _MARGIN:
                return ids[-count - 1 :], False
        size *= 2
    return tokenize(text), True


def _rest_of_spaces(text: str, start: int) -> str:
    """In brief. A run of white space is split by whether a line break comes later in it, however much later."""
    spaces = _SPACES.match(text, start)
    assert spaces is not None
    return "".join(dict.fromkeys(spaces[0])) + text[spaces.end() : spaces.end() + 1]
