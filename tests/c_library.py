"""The built library, through its C interface."""

import ctypes
import dataclasses
import functools
import json
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build/library"


class RefusalError(Exception):
    def __init__(self, message, kind):
        super().__init__(message)
        self.kind = kind


@functools.cache
def _functions():
    library = ctypes.CDLL(str(next(FOLDER.glob("libqwen_onnx.*"))))
    library.qwen_open.restype = library.qwen_start.restype = library.qwen_call.restype = ctypes.c_void_p
    library.qwen_next.restype = library.qwen_error_kind.restype = ctypes.c_char_p
    return library


def _checked(function, *arguments):
    error = ctypes.c_char_p()
    if result := function(*arguments, ctypes.byref(error)):
        return ctypes.c_void_p(result)
    message, kind = error.value.decode(), _functions().qwen_error_kind(error).decode()
    _functions().qwen_free_string(error)
    raise RefusalError(message, kind)


class Reply:
    def __init__(self, handle):
        self._handle = handle

    def __iter__(self):
        return self

    def __next__(self):
        if (event := _functions().qwen_next(self._handle)) is None:
            raise StopIteration
        return json.loads(event)

    def cancel(self):
        _functions().qwen_cancel(self._handle)

    def __del__(self):
        _functions().qwen_free_reply(self._handle)


class Library:
    _handle = None

    def __init__(self, path, **options):
        self._handle = _checked(_functions().qwen_open, str(path).encode(), json.dumps(options, default=str).encode())

    def start(self, prompt, **options):
        return Reply(_checked(_functions().qwen_start, self._handle, json.dumps({"prompt": prompt} | options).encode()))

    def generate(self, prompt, **options):
        """The last event, with the others joined into it."""
        *events, last = self.start(prompt, **options)
        if "error" in last:
            raise RefusalError(last["error"], last["kind"])
        texts = {field: "".join(event.get(field, "") for event in events) for field in ("reasoning", "content")}
        return last | texts | {"tool_calls": [event["tool_call"] for event in events if "tool_call" in event]}

    def call(self, name, **request):
        answer = _checked(_functions().qwen_call, self._handle, name.encode(), json.dumps(request).encode())
        value = json.loads(ctypes.string_at(answer))
        _functions().qwen_free_string(answer)
        return value

    def __del__(self):
        _functions().qwen_close(self._handle)


def assert_same(library, model, prompt, **options):
    """As Python's Model."""
    options = {"max_new_tokens": 24} | options
    ours, theirs = library.generate(prompt, **options), dataclasses.asdict(model.generate(prompt, **options))
    fields = ("token_ids", "finish_reason", "prompt_tokens", "reasoning", "content", "tool_calls")
    assert {field: ours[field] for field in fields} == {field: theirs[field] for field in fields}, options
    return ours
