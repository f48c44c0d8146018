"""The library's own threads, and the record of their work."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from operators import WeightFile, random_matrix, run

COUNTING = """
import gc, os, sys, time
import psutil
from qwen_runtime import Model

def threads():
    return {thread.id for thread in psutil.Process().threads()}

def asleep(ids):
    return all(open(f"/proc/self/task/{id}/stat").read().rpartition(") ")[2][0] == "S" for id in ids)

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

def logits_with(count):
    model = Model(sys.argv[1], threads=count, kernels="native")
    return model, model.logits([1, 2, 3, 4])

expected = logits_with(1)[1]
gc.collect()
before = threads()
(first, logits), (second, _) = logits_with(5), logits_with(5)
wait_for(lambda: len(threads() - before) <= 4)  # a thread that read the tokenizer may still be ending
ours = threads() - before
print(len(ours), (logits == expected).all(), flush=True)
wait_for(lambda: asleep(ours))
if os.fork() == 0:
    print((first.logits([1, 2, 3, 4]) == expected).all(), len(threads()), flush=True)
    os._exit(0)
os.wait()
first.close(), second.close()
del first, second
gc.collect()
wait_for(lambda: not threads() & ours)
"""


def product(tokens, rows=1000):
    file = WeightFile()
    attributes = file.add_matrix(random_matrix(rows, 3, 32, 4)) | {"bias": -1}
    return "Product", file, [torch.randn(tokens, 96)], attributes


@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_bits_depend_on_neither_the_pool_nor_its_size(tokens):
    call = product(tokens)
    [expected] = run(*call, threads=1)
    for threads in (2, 7, 40):
        assert run(*call, threads=threads)[0].equal(expected)
        assert run(*call, threads=0, host_threads=threads)[0].equal(expected)


def test_sessions_run_at_once():
    calls = [product(tokens) for tokens in range(200, 224)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda call: run(*call, threads=3)[0], calls))
    assert all(result.equal(run(*call, threads=1)[0]) for result, call in zip(results, calls, strict=True))


def test_a_failure_on_any_thread_is_reported():
    file = WeightFile()
    table = file.add_matrix(random_matrix(10, 1, 32, 8))
    with pytest.raises(Exception, match="token id 10 is outside"):
        run("Embed", file, [torch.tensor([1] * 500 + [10])], table, threads=4)


@pytest.mark.parametrize("count", [-1, 1025, "two", "2x"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(Exception, match=f"threads must be from 0 to 1024, not {count}"):
        run(*product(1), threads=count)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_are_shared_sleep_start_again_after_a_fork_and_end(export_of):
    command = [sys.executable, "-c", COUNTING, export_of("qwen3", "--precision", "int8")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["4 True", "True 5"]), done.stderr


def test_a_record_has_every_task_within_its_region(tmp_path):
    run(*product(5, rows=320), record=tmp_path / "record")
    regions = [line.split() for line in (tmp_path / "record").read_text().splitlines()]
    assert {label for label, *_ in regions} == {"Product"}
    times = [np.array(numbers, np.int64).reshape(-1, 2) for _, *numbers, _ in regions]
    assert [len(own) - 1 for own in times] == [10, 5, 10]  # packing panels, rounding rows, and the product
    for (begin, end), *tasks in times:
        assert all(begin <= start <= stop <= end for start, stop in tasks)


def test_a_record_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(Exception, match="cannot write a record to"):
        run(*product(1), record=tmp_path / "missing" / "record")
