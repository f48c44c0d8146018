"""Rewrite a native graph as one node, which the library runs by itself. runtime/native/ort/graph.cpp has the form."""

from qwen_runtime.format.contract import NATIVE_DOMAIN
from qwen_runtime.format.protobuf import encode_field, message_of, parts_of

PRODUCTS = (b"Product", b"NormedProduct")  # the operators that adapters change
ADAPTER_POOL, ADAPTER_SPANS = "adapters", "adapter_spans"
_FIRST_ADAPTER_INPUT = 3  # runtime/native/ort/adapted.h
_LEFT_OUT = -1

# Numbers from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 2, 4, 5, 7
_NAME, _VALUE_TYPE, _TYPE_TENSOR, _TENSOR_ELEMENT, _ATTRIBUTE_KIND = 1, 2, 1, 1, 20
_ATTRIBUTE_FORMS = {int: (2, 3), bytes: (3, 4), list: (7, 8)}  # the kind, and the field that holds the value
_IR_VERSION = encode_field(1, 10)
_ADAPTER_INPUTS = {ADAPTER_POOL.encode(): 2, ADAPTER_SPANS.encode(): 7}  # of uint8, and of int64


def as_one_node(serialized: bytes, adapted: bool = False) -> bytes:
    """With `adapted`, the graph and each of its products take the adapters' two inputs too."""
    model = parts_of(serialized)
    graph = parts_of(model[_MODEL_GRAPH][0])
    if adapted:
        graph[_GRAPH_INPUT] += [_tensor_input(name, element) for name, element in _ADAPTER_INPUTS.items()]
    inputs, outputs = ([parts_of(value)[_NAME][0] for value in graph[side]] for side in (_GRAPH_INPUT, _GRAPH_OUTPUT))
    numbers, products = {name: number for number, name in enumerate(inputs)}, 0
    attributes = [_attribute(b"input_count", len(inputs)), _attribute(b"node_count", len(graph[_GRAPH_NODE]))]
    for index, node in enumerate(map(parts_of, graph[_GRAPH_NODE])):
        prefix = b"%d." % index
        if adapted and node[_NODE_TYPE][0] in PRODUCTS:
            node[_NODE_INPUT] += [b""] * (_FIRST_ADAPTER_INPUT - len(node[_NODE_INPUT])) + list(_ADAPTER_INPUTS)
            attributes.append(_attribute(prefix + b"adapted", products))
            products += 1
        attributes += [
            _attribute(prefix + b"type", node[_NODE_TYPE][0]),
            _attribute(prefix + b"inputs", [numbers[name] if name else _LEFT_OUT for name in node[_NODE_INPUT]]),
            _attribute(prefix + b"output_count", len(node[_NODE_OUTPUT])),
            # A field that comes again replaces the first.
            *(own + encode_field(_NAME, prefix + parts_of(own)[_NAME][0]) for own in node[_NODE_ATTRIBUTE]),
        ]
        numbers |= {name: number for number, name in enumerate(node[_NODE_OUTPUT], len(numbers))}
    attributes.append(_attribute(b"results", [numbers[name] for name in outputs]))
    whole = {_NODE_INPUT: inputs, _NODE_OUTPUT: outputs, _NODE_ATTRIBUTE: attributes}
    graph[_GRAPH_NODE] = [message_of(whole | {_NODE_TYPE: [b"Graph"], _NODE_DOMAIN: [NATIVE_DOMAIN.encode()]})]
    return _IR_VERSION + message_of(model | {_MODEL_GRAPH: [message_of(graph)]})


def _attribute(name: bytes, value: int | bytes | list[int]) -> bytes:
    kind, field = _ATTRIBUTE_FORMS[type(value)]
    held = b"".join(encode_field(field, item) for item in (value if isinstance(value, list) else [value]))
    return encode_field(_NAME, name) + encode_field(_ATTRIBUTE_KIND, kind) + held


def _tensor_input(name: bytes, element: int) -> bytes:
    """Of any shape."""
    kind = encode_field(_TYPE_TENSOR, encode_field(_TENSOR_ELEMENT, element))
    return encode_field(_NAME, name) + encode_field(_VALUE_TYPE, kind)
