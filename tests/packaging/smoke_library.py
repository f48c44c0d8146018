"""Unpack the library's archive and chat through its C interface, on any system. It needs the standard library alone.

python smoke_library.py ARCHIVE SMOLLM2.onnx
"""

import ctypes
import json
import shutil
import sys
import tempfile
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path

NAME = {"win32": "qwen_onnx.dll", "darwin": "libqwen_onnx.dylib"}.get(sys.platform, "libqwen_onnx.so")
REQUEST = {"prompt": "What is the capital of France?", "temperature": 0, "max_new_tokens": 8}


def chat(file, export):
    library, error = ctypes.CDLL(str(file)), c_char_p()
    library.qwen_open.restype = library.qwen_start.restype = c_void_p
    library.qwen_next.restype = c_char_p
    model = c_void_p(library.qwen_open(export.encode(), b'{"kernels": "native", "context": 256}', byref(error)))
    assert model, error.value
    reply = c_void_p(library.qwen_start(model, json.dumps(REQUEST).encode(), byref(error)))
    assert reply, error.value
    events = [json.loads(event) for event in iter(lambda: library.qwen_next(reply), None)]
    library.qwen_free_reply(reply)
    library.qwen_close(model)
    return events


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shutil.unpack_archive(sys.argv[1], folder)
        events = chat(*Path(folder).glob(f"*/{NAME}"), sys.argv[2])
    text = "".join(event.get("content", "") for event in events)
    assert "Paris" in text, events
    print(text, events[-1]["token_ids"])
