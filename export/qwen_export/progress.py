"""Progress and notices, on standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """A bar at a terminal. In a log, quick work leaves one line and long work one every ten seconds."""
    terminal = sys.stderr.isatty()
    if not terminal:
        say(label)
    interval = 0.1 if terminal else 10
    return iter(tqdm(items, label, total, leave=False, mininterval=interval, delay=0 if terminal else interval))
