"""Rewrite a native graph as one node, which the library runs by itself. runtime/native/ort/graph.cpp has the form."""

from collections import defaultdict

from qwen_runtime.format.contract import NATIVE_DOMAIN
from qwen_runtime.format.protobuf import encode_field, fields

# Field numbers, from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 2, 4, 5, 7
_NAME = 1  # of a value or an attribute
_ATTRIBUTE_KIND = 20
_ATTRIBUTE_FORMS = {int: (2, 3), bytes: (3, 4), list: (7, 8)}  # the kind, and the field that holds the value


def as_one_node(model: bytes) -> bytes:
    start, end = next((start, end) for number, start, end in fields(model, 0, len(model)) if number == _MODEL_GRAPH)
    graph = _parts(model[start:end])
    inputs, outputs = ([_parts(value)[_NAME][0] for value in graph[side]] for side in (_GRAPH_INPUT, _GRAPH_OUTPUT))
    numbers = {name: number for number, name in enumerate(inputs)}
    attributes = [_attribute(b"input_count", len(inputs)), _attribute(b"node_count", len(graph[_GRAPH_NODE]))]
    for index, node in enumerate(map(_parts, graph[_GRAPH_NODE])):
        prefix = b"%d." % index
        attributes += [
            _attribute(prefix + b"type", node[_NODE_TYPE][0]),
            _attribute(prefix + b"inputs", [numbers[name] for name in node[_NODE_INPUT]]),
            _attribute(prefix + b"output_count", len(node[_NODE_OUTPUT])),
            # A field that comes again replaces the first.
            *(own + encode_field(_NAME, prefix + _parts(own)[_NAME][0]) for own in node[_NODE_ATTRIBUTE]),
        ]
        numbers |= {name: number for number, name in enumerate(node[_NODE_OUTPUT], len(numbers))}
    attributes.append(_attribute(b"results", [numbers[name] for name in outputs]))
    whole = {_NODE_INPUT: inputs, _NODE_OUTPUT: outputs, _NODE_ATTRIBUTE: attributes}
    graph[_GRAPH_NODE] = [_message(whole | {_NODE_TYPE: [b"Graph"], _NODE_DOMAIN: [NATIVE_DOMAIN.encode()]})]
    header = len(encode_field(_MODEL_GRAPH, model[start:end])) - (end - start)
    return model[: start - header] + encode_field(_MODEL_GRAPH, _message(graph)) + model[end:]


def _parts(message: bytes) -> dict[int, list[bytes]]:
    parts = defaultdict(list)
    for number, start, end in fields(message, 0, len(message)):
        parts[number].append(message[start:end])
    return parts


def _message(parts: dict[int, list[bytes]]) -> bytes:
    return b"".join(encode_field(number, value) for number, values in parts.items() for value in values)


def _attribute(name: bytes, value: int | bytes | list[int]) -> bytes:
    kind, field = _ATTRIBUTE_FORMS[type(value)]
    held = b"".join(encode_field(field, item) for item in (value if isinstance(value, list) else [value]))
    return encode_field(_NAME, name) + encode_field(_ATTRIBUTE_KIND, kind) + held
