"""What the cache takes of the machine, on Windows too."""

import ctypes
import importlib
import mmap
import sys

import pytest

from checkpoints import some_ids
from qwen_runtime import Model, runners
from qwen_runtime.cache import store
from qwen_runtime.system import memory as system_memory

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 40}


class AsOnWindows:
    """Memory that is reserved and not committed cannot be touched."""

    def __init__(self):
        self.maps, self.committed = {}, 0
        self._libc = ctypes.CDLL(None)

    def VirtualAlloc(self, address, size, kind, _):
        if address is None:
            memory = mmap.mmap(-1, size)
            self.maps[address := ctypes.addressof(ctypes.c_char.from_buffer(memory))] = memory
        access = mmap.PROT_READ | mmap.PROT_WRITE if kind == 0x1000 else 0
        self.committed += size if access else 0
        slack = address % mmap.PAGESIZE
        assert self._libc.mprotect(ctypes.c_void_p(address - slack), ctypes.c_size_t(size + slack), access) == 0
        return address

    def VirtualFree(self, *_):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="it stands in for Windows")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_pages_are_committed_as_they_are_used(export_of, tmp_path, monkeypatch, family):
    path, prompt, system = export_of(family, "--precision", "int8"), some_ids(40) * 3, AsOnWindows()
    expected = Model(path).generate(prompt, **GREEDY).token_ids
    monkeypatch.setattr(system_memory, "windows_memory", lambda: system)
    for loading in ({"cache_dir": tmp_path}, {"cache_dir": tmp_path}, {"kernels": "stock"}):
        model = Model(path, **loading)
        assert model.generate(prompt, **GREEDY).token_ids == expected or "kernels" in loading
        assert model.generate(prompt[:50], **GREEDY).token_ids
    assert 0 < system.committed < sum(map(len, system.maps.values())) / 5


def test_the_budget_is_what_the_weights_leave(tiny, monkeypatch, kernels):
    weights = tiny.with_name("out.onnx.data").stat().st_size
    monkeypatch.setattr(store, "usable_memory", lambda: 2 * weights)
    engine = Model(tiny, kernels=kernels, context=64, slots=64)._loaded.engine
    engine.preallocate()
    assert 0.4 * weights < engine.runner.store.size <= weights / 2


def test_on_windows_a_runtime_that_does_not_load_names_visual_cpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match=r"Visual C\+\+"):
        importlib.reload(runners)


def test_an_old_onnx_runtime_is_refused(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.30.1")
    with pytest.raises(ImportError, match=r"1\.30\.1 is too old"):
        importlib.reload(runners)
