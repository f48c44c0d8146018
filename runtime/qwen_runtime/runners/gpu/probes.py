"""Hold a GPU to the CPU's results, which the export has stored. Vendors' shaders differ, and some are wrong."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from qwen_runtime.cache.base import Place
from qwen_runtime.format import gpu
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.runners.base import Kind, Output, Row, Span, Want
from qwen_runtime.runners.gpu.store import GpuStore

Forward = Callable[[list[Span]], list[Output]]

_WORST_MULTIPLE = 8  # of the limit, which is for the median row
_START, _FIRST, _SECOND = range(3)  # the parts of a probe
# Each step names its probe, and how many tokens of the first ending and of the second it reads.
# The two captured shapes take turns, so that one which spoils the other is found out.
_STEPS = [("shared pages", 5, 9), *[("a decode", 1, 0), ("a batch", 1, 1)] * 5]


def first_failure(forward: Forward, store: GpuStore, metadata: Metadata) -> str:
    """Empty if there is none."""
    limit = gpu.Probe(**metadata.gpu_probe).limit
    # Rounding makes a router choose another expert here and there, which moves those rows a long way.
    worst_limit = sys.float_info.max if metadata.gpu_settings["experts"] else _WORST_MULTIPLE * limit
    for name, errors in errors_by_probe(forward, store, metadata).items():
        median, worst = np.median(errors), np.max(errors)
        if not (median <= limit and worst <= worst_limit):
            return f"on {name}, it is off from the CPU by {median:.2g} (limit {limit:.2g}), and {worst:.2g} at worst"
    return ""


def errors_by_probe(forward: Forward, store: GpuStore, metadata: Metadata) -> dict[str, list[float]]:
    probe, errors = gpu.Probe(**metadata.gpu_probe), defaultdict(list)
    wants = Want.SHORTLIST if metadata.task == Task.GENERATE else Want.LOGITS
    for name, part, index, row in _rows(forward, store, probe, wants):
        found = row.logits()[probe.columns[part][index]]
        error = float(np.sqrt(np.mean((found - probe.values[part][index]) ** 2))) / (probe.spread or 1)
        errors[name].append(error if _has_true_shortlist(row) else np.inf)
    return errors


def _rows(forward: Forward, store: GpuStore, probe: gpu.Probe, wants: Want) -> Iterator[tuple[str, int, int, Row]]:
    """Each with its probe's name, and its place among the stored results. It uses the store's last pages."""
    start, count = len(probe.start), store.pages_for(gpu.PROBE_START + gpu.PROBE_ENDING)
    *own, other = range(store.spare_page - 1, store.spare_page - count - 2, -1)
    [output] = forward([Span(Kind.PROMPT, Place(0, own, (0, 1)), probe.start, gpu.PROBE_ENDING, wants)])
    for index, row in enumerate(output.rows):
        yield "a long prompt", _START, index, row
    store.copy(own[-1], other, start % store.page_tokens)
    pages, done = {_FIRST: own, _SECOND: [*own[:-1], other]}, {_FIRST: 0, _SECOND: 0}
    states = {_FIRST: (1, 2), _SECOND: (1, 3)}  # to read and to write; afterwards each goes to and fro between two
    for number, (name, *counts) in enumerate(_STEPS):
        spans = {}
        for part in (_FIRST, _SECOND) if number % 4 else (_SECOND, _FIRST):
            if tokens := probe.endings[part - 1][done[part] :][: counts[part - 1]]:
                place = Place(start + done[part], pages[part], states[part])
                spans[part] = Span(Kind.PROMPT, place, tokens, len(tokens), wants)
                states[part] = {2: (2, 1), 1: (1, 2), 3: (3, 4), 4: (4, 3)}[states[part][1]]
        for part, output in zip(spans, forward(list(spans.values())), strict=True):
            for row in output.rows:
                yield name, part, done[part], row
                done[part] += 1


def _has_true_shortlist(row: Row) -> bool:
    if row.shortlist is None:
        return True
    logits, (ids, best, bound) = row.logits(), row.shortlist
    if min(ids) < 0 or max(ids) >= len(logits) or np.isnan(bound):
        return False
    highest = np.sort(np.partition(logits, -len(ids))[-len(ids) :])[::-1]
    return bool(logits[ids].tolist() == best == highest.tolist())
