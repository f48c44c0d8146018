"""The adapters of one model, in one pool of bytes that a runner is given."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qwen_runtime.cache.store import Bytes
from qwen_runtime.errors import InputError
from qwen_runtime.format.adapter_file import read_body, read_header
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.integrity import weights_id
from qwen_runtime.runners.base import Adapter

_ALIGNMENT = 64

_log = logging.getLogger("qwen_runtime")


def load_adapters(
    files: Mapping[str, str | os.PathLike[str]], model: Path, metadata: Metadata
) -> tuple[Bytes | None, dict[str, Adapter]]:
    """The pool, and each adapter by its name."""
    if not files:
        return None, {}
    paths = {name: Path(file) for name, file in files.items()}
    headers = {name: read_header(path) for name, path in paths.items()}
    own = weights_id(model, metadata)
    for name, header in headers.items():
        if header.base == metadata.data_id == "":  # neither says anything to hold it to
            _log.warning("%s: does not record its base; convert it again with --for %s", paths[name], model)
        elif header.base != own:
            raise InputError(
                f"{paths[name]}: was made for another export than {model.name}; convert it again with --for {model}"
            )
    pool = np.empty(sum(header.size + _ALIGNMENT for header in headers.values()), np.uint8)
    adapters, offset = {}, 0
    for name, header in headers.items():
        offset += -(pool.ctypes.data + offset) % _ALIGNMENT
        read_body(paths[name], header, pool[offset : offset + header.size].data)
        adapters[name] = Adapter(offset, header.digest.encode())
        offset += header.size
    return pool, adapters
