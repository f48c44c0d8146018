"""Rewrite a native graph as one node, which the library runs by itself. runtime/native/ort/graph.cpp has the form."""

from qwen_runtime.format.contract import NATIVE_DOMAIN
from qwen_runtime.format.graph_parts import (
    GRAPH_INPUT,
    GRAPH_NODE,
    GRAPH_OUTPUT,
    NAME,
    NODE_ATTRIBUTE,
    NODE_DOMAIN,
    NODE_INPUT,
    NODE_OUTPUT,
    NODE_TYPE,
    attribute,
    graph_of,
    with_graph,
)
from qwen_runtime.format.protobuf import encode_field, message_of, parts_of

_LEFT_OUT = -1


def as_one_node(model: bytes) -> bytes:
    graph = graph_of(model)
    inputs, outputs = ([parts_of(value)[NAME][0] for value in graph[side]] for side in (GRAPH_INPUT, GRAPH_OUTPUT))
    numbers = {name: number for number, name in enumerate(inputs)}
    attributes = [attribute(b"input_count", len(inputs)), attribute(b"node_count", len(graph[GRAPH_NODE]))]
    for index, node in enumerate(map(parts_of, graph[GRAPH_NODE])):
        prefix = b"%d." % index
        attributes += [
            attribute(prefix + b"type", node[NODE_TYPE][0]),
            attribute(prefix + b"inputs", [numbers[name] if name else _LEFT_OUT for name in node[NODE_INPUT]]),
            attribute(prefix + b"output_count", len(node[NODE_OUTPUT])),
            # A field that comes again replaces the first.
            *(own + encode_field(NAME, prefix + parts_of(own)[NAME][0]) for own in node[NODE_ATTRIBUTE]),
        ]
        numbers |= {name: number for number, name in enumerate(node[NODE_OUTPUT], len(numbers))}
    attributes.append(attribute(b"results", [numbers[name] for name in outputs]))
    whole = {NODE_INPUT: inputs, NODE_OUTPUT: outputs, NODE_ATTRIBUTE: attributes}
    graph[GRAPH_NODE] = [message_of(whole | {NODE_TYPE: [b"Graph"], NODE_DOMAIN: [NATIVE_DOMAIN.encode()]})]
    return with_graph(model, graph)
