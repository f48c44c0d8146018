"""Take a serialized ONNX model's graph apart, and put it together again."""

from qwen_runtime.format.protobuf import encode_field, fields, message_of, parts_of

Parts = dict[int, list[bytes]]

# Field numbers, from onnx.proto.
_MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_INPUT, GRAPH_OUTPUT = 1, 11, 12
NODE_INPUT, NODE_OUTPUT, NODE_TYPE, NODE_ATTRIBUTE, NODE_DOMAIN = 1, 2, 4, 5, 7
NAME = 1  # of a value or an attribute
_VALUE_TYPE, _TYPE_TENSOR, _TENSOR_ELEMENT = 2, 1, 1
_ATTRIBUTE_KIND = 20
_ATTRIBUTE_FORMS = {int: (2, 3), bytes: (3, 4), list: (7, 8)}  # the kind, and the field that holds the value

UINT8, INT64 = 2, 7


def graph_of(model: bytes) -> Parts:
    return parts_of(parts_of(model)[_MODEL_GRAPH][0])


def with_graph(model: bytes, graph: Parts) -> bytes:
    start, end = next((start, end) for number, start, end in fields(model, 0, len(model)) if number == _MODEL_GRAPH)
    header = len(encode_field(_MODEL_GRAPH, model[start:end])) - (end - start)
    return model[: start - header] + encode_field(_MODEL_GRAPH, message_of(graph)) + model[end:]


def attribute(name: bytes, value: int | bytes | list[int]) -> bytes:
    kind, field = _ATTRIBUTE_FORMS[type(value)]
    held = b"".join(encode_field(field, item) for item in (value if isinstance(value, list) else [value]))
    return encode_field(NAME, name) + encode_field(_ATTRIBUTE_KIND, kind) + held


def tensor_input(name: bytes, element: int) -> bytes:
    """Of any shape."""
    kind = encode_field(_TYPE_TENSOR, encode_field(_TENSOR_ELEMENT, element))
    return encode_field(NAME, name) + encode_field(_VALUE_TYPE, kind)
