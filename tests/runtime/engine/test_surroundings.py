"""A loaded model, when its files are replaced or its process forks."""

import os
import shutil
import subprocess
import sys

import pytest

from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.format import integrity

# The writer empties the file, as cp does first, while steps are running.
OVERWRITING = """
import subprocess, sys
from qwen_runtime import Model, QwenOnnxError
model = Model(sys.argv[1], kernels=sys.argv[2])
expected = model.generate([1], max_new_tokens=200, ignore_eos=True).token_ids
subprocess.Popen(["sh", "-c", 'sleep 0.2; : > "$0"', sys.argv[1] + ".data"])
try:
    while model.generate([1], max_new_tokens=200, ignore_eos=True).token_ids == expected:
        pass
except QwenOnnxError as error:
    print(error)
"""
FORKING = """
import os, sys, threading
from qwen_runtime import Model, QwenOnnxError
model = Model(sys.argv[1], kernels=sys.argv[2])

def in_child():
    if os.fork() == 0:
        try:
            print(model.generate("hi", regex="yes").text, flush=True)
        except QwenOnnxError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

model.generate("hi", max_new_tokens=2)
in_child()
runner, inside = model._loaded.engine.runner, threading.Event()
runner.forward = lambda spans: (inside.set(), threading.Event().wait())
threading.Thread(target=model.generate, args=["hi"], daemon=True).start()
inside.wait()
in_child()
"""
INHERITING = """
import gc, os, signal, sys
from qwen_runtime import Model
model = Model(sys.argv[1], kernels=sys.argv[2], threads=2)
model.generate("hi", max_new_tokens=2)
for drops in (True, False):
    if os.fork() == 0:
        signal.alarm(40)
        own = Model(sys.argv[1], kernels=sys.argv[2], threads=2)
        if drops:
            model.close()
            del model
            gc.collect()
        print(own.generate("hi", regex="yes").text, flush=True)
        sys.exit()
    print(os.wait()[1], flush=True)
"""


@pytest.fixture
def path(tiny, tmp_path):
    return shutil.copytree(tiny.parent, tmp_path / "copy") / "out.onnx"


def run(code, path, kernels):
    return subprocess.run(
        [sys.executable, "-c", code, path, kernels], capture_output=True, text=True, timeout=60, check=True
    ).stdout


def test_weights_that_are_copied_over_fail_with_the_cause(path, kernels, export_of):
    model = Model(path, kernels=kernels)
    stream = model.stream("hi", ignore_eos=True)
    next(stream)
    stream.close()
    os.close(os.open(path.with_name("out.onnx.data"), os.O_WRONLY | os.O_NONBLOCK))  # an idle model keeps no writer out
    shutil.copyfile(export_of("qwen2").with_name("out.onnx.data"), path.with_name("out.onnx.data"))
    with pytest.raises(QwenOnnxError, match="overwritten while the model was loaded"):
        model.generate("hi")


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
def test_a_writer_in_the_middle_of_a_step_causes_no_crash(path, kernels):
    assert "overwritten" in run(OVERWRITING, path, kernels)


def test_touch_chmod_a_link_and_an_equal_copy_disturb_nothing(path, kernels):
    model, data = Model(path, kernels=kernels), path.with_name("out.onnx.data")
    options = {"max_new_tokens": 12, "ignore_eos": True, "speculate": False}
    expected = model.generate("hi", **options).token_ids
    stream = model.stream("hi", **options)
    for command in ("touch", "touch -d 2001-01-01", "chmod 600", 'ln "$0" "$0.link"; :'):
        next(stream)
        subprocess.run(["sh", "-c", f'{command} "$0"', data], check=True)
        assert not model._loaded.engine.watch.changed  # as /health asks
    list(stream)
    assert stream.result.token_ids == expected
    data.write_bytes(data.read_bytes())
    assert model.generate("hi", **options).token_ids == expected


def test_a_write_that_the_samples_miss_is_caught_after_a_touch(path, kernels, monkeypatch):
    monkeypatch.setattr(integrity.StoredWeights, "look_right", lambda _: True)
    model, data = Model(path, kernels=kernels), path.with_name("out.onnx.data")
    data.touch()
    model.logits([1])
    data.write_bytes(b"?" * 4 + data.read_bytes()[4:])
    with pytest.raises(QwenOnnxError, match="overwritten"):
        model.logits([1])
    assert model._loaded.engine.watch.changed


def test_a_write_that_keeps_the_size_and_the_time_is_caught(path, kernels):
    model, data = Model(path, kernels=kernels), path.with_name("out.onnx.data")
    before = data.stat()
    data.write_bytes(bytes(before.st_size))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(QwenOnnxError, match="overwritten"):
        model.logits([1])


def test_weights_that_are_renamed_over_disturb_nothing(path, kernels):
    model = Model(path, kernels=kernels)
    before = model.logits([1, 2])
    path.with_name("new").write_text("other weights")
    path.with_name("new").replace(path.with_name("out.onnx.data"))
    assert (model.logits([1, 2]) == before).all()


def test_a_forked_child_generates_unless_a_request_was_running(path, kernels):
    idle, busy = run(FORKING, path, kernels).splitlines()
    assert idle == "yes"
    assert "load a Model after the fork" in busy


def test_a_forked_child_can_drop_an_inherited_model_or_exit_with_it(path, kernels):
    assert run(INHERITING, path, kernels).split() == ["yes", "0", "yes", "0"]
