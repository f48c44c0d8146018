"""The tensors in a file that torch.save wrote, each mapped only while it is in use."""

import pickle
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qwen_export.read.tensors import Header
from qwen_runtime.errors import InputError

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# As safetensors names them.
_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.int32: "I32",
}
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the padding that follow it


@dataclass(frozen=True)
class _Pickled(Header):
    layout: Tensor = field(default=torch.empty(0), compare=False)  # has a type, a shape and strides, but no values
    start: int = 0  # of its storage in the file

    def load(self) -> Tensor:
        layout = self.layout
        if not layout.numel():
            return torch.empty(layout.shape, dtype=layout.dtype)
        storage = np.memmap(self.file, np.uint8, "c", self.start, layout.untyped_storage().nbytes())
        tensor = torch.from_numpy(storage).view(layout.dtype)
        tensor = tensor.as_strided(layout.shape, layout.stride(), layout.storage_offset())
        if self.part is not None:
            expert, row = self.part
            tensor = tensor[expert, row : row + self.shape[0]]
        return tensor.contiguous()


def pickled_headers(path: Path) -> dict[str, Header]:
    """Names that share one tensor, as tied tables do, share one header."""
    tensors, records = _layouts(path), _records(path)
    headers: dict[str, Header] = {}
    seen: dict[object, Header] = {}
    for key, layout in tensors.items():
        storage = layout.untyped_storage()
        start, shape = storage._checkpoint_offset, tuple(layout.shape)
        if start is None or records.get(start) != storage.nbytes():
            raise InputError(f"{path}: {key} is not stored as torch.save leaves it; save the weights as safetensors")
        dtype = _TYPE_NAMES.get(layout.dtype, str(layout.dtype))
        place = (start, layout.storage_offset(), shape, layout.stride(), dtype)
        headers[key] = seen.setdefault(place, _Pickled(path, key, shape, dtype, None, layout, start))
    return headers


def _layouts(path: Path) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: cut short, or not the zip file that torch.save writes; download it again")
    try:
        saved = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: a pickle that holds more than tensors, which is never opened because it can run code; "
            "save the weights as safetensors"
        ) from error
    except Exception as error:  # damage shows as many types of error
        raise InputError(f"{path}: damaged, or not written by torch.save; download it again") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path}: holds a {type(saved).__name__}; save the model's state_dict alone")
    for key, value in saved.items():
        if not isinstance(key, str) or not isinstance(value, Tensor) or value.layout != torch.strided:
            raise InputError(f"{path}: {key} is not a plain tensor; save the model's state_dict alone")
    return saved


def _records(path: Path) -> dict[int, int]:
    """The size of each uncompressed record, by where it starts. Torch only infers that, and repacking moves them."""
    sizes = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for record in archive.infolist():
            if record.compress_type == zipfile.ZIP_STORED:
                file.seek(record.header_offset)
                lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                sizes[file.tell() + sum(lengths)] = record.file_size
    return sizes
