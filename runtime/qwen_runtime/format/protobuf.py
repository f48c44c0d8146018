"""Protobuf's wire format, as far as ONNX files need it. A library would load a whole file, weights and all."""

import mmap
from collections import defaultdict
from collections.abc import Iterator

_NUMBER, _BYTES, _FLOAT = 0, 2, 5  # the kinds of field


def fields(buffer: mmap.mmap | bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Number, start and end of each length-delimited field of a message."""
    while position < end:
        tag, position = _varint(buffer, position)
        if tag & 7 == _FLOAT:
            position += 4
            continue
        value, position = _varint(buffer, position)
        if tag & 7 == _BYTES and position + value <= end:
            yield tag >> 3, position, position + value
            position += value
        elif tag & 7 != _NUMBER or tag == 0:
            raise ValueError("not a field of an ONNX model")


def parts_of(message: bytes) -> dict[int, list[bytes]]:
    """Its length-delimited fields, by number."""
    parts = defaultdict(list)
    for number, start, end in fields(message, 0, len(message)):
        parts[number].append(message[start:end])
    return parts


def message_of(parts: dict[int, list[bytes]]) -> bytes:
    return b"".join(encode_field(number, value) for number, values in parts.items() for value in values)


def encode_field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(number << 3 | _NUMBER) + _encode_varint(value % 2**64)
    return _encode_varint(number << 3 | _BYTES) + _encode_varint(len(value)) + value


def _varint(buffer: mmap.mmap | bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = buffer[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("varint too long")


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
