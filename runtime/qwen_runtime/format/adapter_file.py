"""An adapter to load at run time: a mark, a line of JSON, and the bytes that runtime/native/core/adapters.h draws."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import ADAPTER_MARK
from qwen_runtime.format.foreign import describe_stand_in

_VERSION = 1
_LONGEST_HEADER = 2**16


@dataclass(frozen=True)
class AdapterHeader:
    base: str  # the weights_id of the export that it was made for
    size: int
    digest: str
    verification: dict[str, Any] = field(default_factory=dict)


def encode_adapter(body: bytes, base: str, verification: dict[str, Any]) -> bytes:
    header = AdapterHeader(base, len(body), hashlib.sha256(body).hexdigest(), verification)
    return ADAPTER_MARK + json.dumps({"format_version": _VERSION} | asdict(header)).encode() + b"\n" + body


def read_header(path: Path) -> AdapterHeader:
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(ADAPTER_MARK)) == ADAPTER_MARK:
                return _parse(path, file.readline(_LONGEST_HEADER))
        if words := describe_stand_in(path):
            raise InputError(f"{path}: {words}")
    raise InputError(f"{path}: not a converted adapter; make one with export-onnx ADAPTER out.adapter --for MODEL.onnx")


def read_body(path: Path, header: AdapterHeader, into: memoryview) -> None:
    with path.open("rb") as file:
        file.seek(-header.size, 2)
        file.readinto(into)
    if hashlib.sha256(into).hexdigest() != header.digest:
        raise _damaged(path)


def _parse(path: Path, line: bytes) -> AdapterHeader:
    try:
        saved = json.loads(line)
        if (version := saved["format_version"]) <= _VERSION:
            header = AdapterHeader(saved["base"], saved["size"], saved["digest"], saved["verification"])
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path) from error
    if version > _VERSION:
        raise InputError(f"{path}: format version {version} is newer than this runtime's {_VERSION}; upgrade qwen-onnx")
    if type(header.size) is not int or header.size != path.stat().st_size - len(ADAPTER_MARK) - len(line):
        raise _damaged(path)
    return header


def _damaged(path: Path) -> InputError:
    return InputError(f"{path}: damaged or cut short; copy or convert it again")
