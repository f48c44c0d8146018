"""Programs that are built and run outside the checkout, against a copy of the library's folder."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from c_library import FOLDER
from qwen_runtime import Model

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run(*command, **environment):
    environment = {"PATH": os.environ["PATH"]} | environment
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, env=environment)


def succeed(*command, **environment):
    done = run(*command, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "library")


@pytest.fixture
def chat(tmp_path, folder):
    source, build = shutil.copytree(ROOT / "examples/c", tmp_path / "source"), tmp_path / "build"
    succeed("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={folder}")
    succeed("cmake", "--build", build)
    return build / "chat"


def test_a_chat_with_real_weights_on_the_native_kernels(chat, folder, real_export):
    _, path = real_export("HuggingFaceTB/SmolLM2-135M-Instruct", "int8")
    prompt = "What is the capital of France?"
    for request in ({"prompt": prompt}, {"prompt": "Why is the sky blue?", "max_new_tokens": 100}):
        done = run(chat, path, json.dumps(request | {"temperature": 0}), LD_DEBUG="files")
        *events, last = map(json.loads, done.stdout.splitlines())
        expected = Model(path, kernels="native").generate(**request, temperature=0)
        assert last["token_ids"] == expected.token_ids
        assert "".join(event["content"] for event in events) == expected.content
        assert "libqwen_kernels" in done.stderr
        assert "libpython" not in done.stderr
    rust = shutil.copy(ROOT / "runtime/embed/target/release/examples/chat", folder)
    assert "Paris" in succeed(rust, path, prompt)


def test_without_the_kernels_it_runs_on_stock_ones(chat, folder, tiny):
    (folder / "libqwen_kernels.so").unlink()
    last = json.loads(succeed(chat, tiny, '{"prompt": "hi", "max_new_tokens": 9}').splitlines()[-1])
    assert last["token_ids"] == Model(tiny, kernels="stock").generate("hi", max_new_tokens=9).token_ids


def test_other_onnx_runtimes(chat, folder, tiny):
    request, runtime = '{"prompt": "hi", "max_new_tokens": 9}', folder / "libonnxruntime.so"
    shutil.copy(next(ROOT.glob("build/ort-oldest/onnxruntime/capi/libonnxruntime.so.*")), runtime)
    assert "ONNX Runtime 1.24.3 is too old" in run(chat, tiny, request).stderr
    runtime.unlink()
    assert "put it beside this library" in run(chat, tiny, request).stderr


def test_misuse_under_the_address_sanitizer(tmp_path, folder, tiny, changed):
    flags = succeed("pkg-config", "--cflags", "--libs", "qwen_onnx", PKG_CONFIG_PATH=str(folder)).split()
    program = tmp_path / "misuse"
    succeed("cc", "-Wall", "-Werror", "-g", "-fsanitize=address", "-pthread", HERE / "misuse.c", *flags, "-o", program)
    for options in ({"slots": 2}, {"kernels": "stock"}):
        succeed(program, changed(tiny, max_positions=2**20), json.dumps(options), LD_LIBRARY_PATH=str(folder))


def test_it_exports_what_the_header_declares_and_nothing_else():
    exported = succeed("nm", "--dynamic", "--defined-only", "--just-symbols", FOLDER / "libqwen_onnx.so").split()
    assert set(exported) == set(re.findall(r"\b(qwen_\w+)\(", (FOLDER / "qwen_onnx.h").read_text()))
