"""The shapes of a graph's weights, read without loading it."""

from pathlib import Path

from qwen_runtime.format.modelfile import _INITIALIZER_FIELD, _NAME_FIELD, _fields, _varint, graph_extent, map_file

_DIMENSION_TAG = 1 << 3  # field 1 of TensorProto, a varint. Each dimension has one, ahead of all other fields.


def initializer_shapes(path: Path) -> dict[str, list[int]]:
    shapes = {}
    with map_file(path) as buffer:
        for number, start, end in _fields(buffer, *graph_extent(buffer)):
            if number != _INITIALIZER_FIELD:
                continue
            shape = []
            while buffer[start] == _DIMENSION_TAG:
                size, start = _varint(buffer, start + 1)
                shape.append(size)
            parts = {part: slice(low, high) for part, low, high in _fields(buffer, start, end)}
            shapes[buffer[parts[_NAME_FIELD]].decode()] = shape
    return shapes
