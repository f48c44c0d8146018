"""A GGUF's settings, and where its tensors lie. Every size is checked before it is used."""

import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from qwen_runtime.errors import InputError

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_MOST_VALUES = 2**23  # in a header, where eight bytes of text count as one


class Stored(NamedTuple):
    """A tensor, or some rows of one. A vector has one number in each row."""

    file: Path
    offset: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1]) if len(self.shape) > 1 else self.shape[0]

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // self.rows * size // block

    def take(self, first: int, count: int) -> "Stored":
        return self._replace(offset=self.offset + first * self.row_bytes, shape=(count, *self.shape[1:][-1:]))

    def read(self) -> NDArray[np.uint8]:
        return np.fromfile(self.file, np.uint8, self.rows * self.row_bytes, offset=self.offset).reshape(self.rows, -1)


def shard_names(name: str) -> list[str]:
    """All the files of a model, from the name of any one."""
    if not (found := _SHARD.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in range(1, max(1, int(found[2])) + 1)]


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Its settings and its tensors, with those of its other shards."""
    settings, tensors = _read_one(path)
    if (count := settings.get("split.count", 0)) in (0, 1):
        return settings, tensors
    if len(names := shard_names(path.name)) != count:
        raise InputError(f"{path}: is one of {count} shards; give them their names, as in NAME-00001-of-0000N.gguf")
    all_tensors: dict[str, Stored] = {}
    for number, shard in reversed(list(enumerate(map(path.with_name, names)))):  # the first has the settings
        if not shard.is_file():
            raise InputError(f"{shard}: this shard is missing; download it")
        own, found = (settings, tensors) if shard == path else _read_one(shard)
        if own.get("split.no") != number or found.keys() & all_tensors.keys():
            raise InputError(f"{shard}: is not shard {number + 1} of this model; download the shards again")
        all_tensors |= found
    if len(all_tensors) != own.get("split.tensors.count"):
        raise InputError(f"{path}: its shards are from different models; download them again")
    return own, all_tensors


class _CheckedReader(GGUFReader):
    """The package's own takes every count and length on trust, and makes several arrays for each word of a list."""

    _values = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._count(1)
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, and its header calls for {end:,} or more")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        self._count(len(text) // 8)
        return length, text

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A list becomes one part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        self._count(count)
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, end = self._get_texts(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _get_texts(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        texts, data = np.empty(count, object), self.data.data
        for index in range(count):
            [length] = struct.unpack_from("<Q", data, offset)
            self._count(length // 8)
            offset += 8 + length
            texts[index] = str(data[offset - length : offset], "utf-8")
        return texts, offset

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise ValueError("its header claims more values than any model has")


def _read_one(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    with path.open("rb") as file:
        if (version := file.read(8)[4:]).startswith(b"\0\0") and any(version):
            raise InputError(f"{path}: is a GGUF for big-endian processors; download the usual one")
    try:
        reader = _CheckedReader(path)
        settings = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        tensors, end = {}, int(reader.data_offset)
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            if each.data_offset != end or not shape or math.prod(shape) != each.n_elements or 0 in shape:
                raise ValueError(f"the size or the place of {each.name!r:.80} is wrong")
            tensors[each.name] = Stored(path, end, each.tensor_type, shape)
            end += each.n_bytes + -each.n_bytes % int(reader.alignment)
    except (IndexError, KeyError, OverflowError, ValueError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise InputError(f"{path}: has weights of a type that is not known ({error}); use another file") from error
        raise InputError(f"{path}: a GGUF that is cut short or damaged ({error!s:.200}); download it again") from error
    return settings, tensors


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 1e-6 is meant, and not the float32 that is nearest to it
    return field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()
