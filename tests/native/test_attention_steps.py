"""Steps whose spans meet in the cache, and steps at the end of a long context."""

import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from operators import run
from paged import Layer

MIB = 2**20


def attend(layer, parts, **settings):
    return run("PagedAttention", *layer.arguments(parts), cache_type=layer.cache_type, **settings)[0]


@pytest.mark.parametrize("cache_type", ["fp32", "int8"])
@pytest.mark.parametrize("cuts", [(0, 32, 35), (0, 5, 9), (0, 3, 40, 41, 110)], ids=str)
@pytest.mark.parametrize("threads", [1, 4])
def test_a_span_reads_what_a_later_span_of_its_step_writes(cuts, cache_type, threads):
    layer = Layer([cuts[-1]], cache_type=cache_type)
    expected = layer.attend([[(0, 0, cuts[-1])]])
    layer.pool.fill(0xFF)
    parts = [(0, start, end) for start, end in itertools.pairwise(cuts)][::-1]
    rows = attend(layer, parts, threads=threads).split([end - start for _, start, end in parts])
    assert all(own.equal(expected[start:end]) for own, (_, start, end) in zip(rows, parts, strict=True))


def test_a_span_reads_a_prefix_that_another_sequence_writes():
    layer = Layer([34, 32])
    layer.qkv[1] = layer.qkv[0][:32]
    expected = layer.attend([[(0, 0, 34)]])
    layer.pool.fill(0xFF)
    layer.table[layer.first_pages[1]] = layer.table[0]
    assert attend(layer, [(0, 32, 34), (1, 0, 32)], threads=1)[:2].equal(expected[32:])


def test_two_spans_may_not_write_one_place():
    layer = Layer([40])
    with pytest.raises(Exception, match=f"slot 3 of page {layer.table[1]} is written twice, by spans 1 and 0"):
        attend(layer, [(0, 35, 40), (0, 0, 36)])
    assert (layer.pool == 0xFF).all()


@pytest.mark.parametrize("window", [0, 700])
def test_waves_give_the_bits_of_whole_chunks(window):
    """The late step's chunks are divided, and their results fill several waves. The whole prompt's are not."""
    layer = Layer([1600], heads=4, kv_heads=1, size=512, window=window, cache_type="fp16")
    whole = layer.attend([[(0, 0, 1600)]])
    assert attend(layer, [(0, 1405, 1600)], threads=3).equal(whole[1405:])


@pytest.mark.parametrize("cache_type", ["fp16", "int8"])
def test_streams_that_decode_beside_a_prompt_get_their_own_bits(cache_type):
    """With more KV heads than a thread keeps queries for, and ends on both sides of a segment's."""
    lengths = [64, 65, 513, 800, 70]
    layer = Layer(lengths, heads=20, kv_heads=10, cache_type=cache_type)
    streams = list(enumerate(lengths[:-1]))
    whole = layer.attend([[(number, 0, length) for number, length in enumerate(lengths)]])
    before, last = (
        [(number, 0, end - 1) for number, end in streams],
        [(number, end - 1, end) for number, end in streams],
    )
    assert layer.attend([before, [*last[:2], (4, 0, 70), *last[2:]]], threads=3).equal(whole)


def resident_bytes(kind):
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="reads the peak from /proc")
def test_scratch_does_not_grow_with_the_context():
    """A result for each of 256 segments and 512 queries would take 128 MiB."""
    layer, start = Layer([128], heads=4, kv_heads=1, size=256, cache_type="fp16"), 256 * 256
    layer.attend([[(0, 0, 128)]])
    file, (qkv, cos, sin, _, pages, pool), attributes = layer.arguments([(0, 0, 128)])
    past, pool = np.zeros(start // 32, np.int32), np.concatenate([pool[:1], pool])  # one page stands for all the past
    inputs = [qkv, cos, sin, np.array([(start, 128, 0, 0)], np.int32), np.append(past, pages + 1), pool]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    before = resident_bytes("VmRSS")
    [rows] = run("PagedAttention", file, inputs, attributes, cache_type="fp16")
    assert rows.isfinite().all()
    assert resident_bytes("VmHWM") - before < 40 * MIB
