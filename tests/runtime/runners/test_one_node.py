"""A native graph gives the same as one node of the library's as it does node by node, and a broken one is refused."""

import base64
from dataclasses import replace

import numpy as np
import onnx
import pytest

from qwen_runtime import QwenOnnxError
from qwen_runtime.cache.base import Place
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import session as native_session
from qwen_runtime.runners.native.one_node import as_one_node
from qwen_runtime.runners.native.runner import NativeRunner


@pytest.fixture
def path(export_of):
    return export_of("qwen3", "--precision", "int8")


def steps(path):
    """Sizes rise and fall, and one step wants no logits."""
    runner = NativeRunner(path, read_metadata(path), Loading())

    def span(start, count, rows, pages, states):
        return Span(
            Kind.PROMPT, Place(start, pages, states if runner.store.state_count else None), [*range(count)], rows
        )

    return [
        *runner.session.run([span(0, 3, 0, [0], (0, 1))]),
        *runner.session.run([span(3, 40, 2, [0, 1], (1, 2)), span(0, 1, 1, [2], (0, 3))]),
        *runner.session.run([span(43, 1, 1, [0, 1], (2, 1))]),
    ]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_outputs_are_those_of_separate_nodes(export_of, family, monkeypatch):
    path = export_of(family, "--precision", "int8")
    whole = steps(path)
    monkeypatch.setattr(native_session, "as_one_node", lambda model, adapted: model)
    apart = steps(path)
    for actual, expected in zip(whole, apart, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_onnx_reads_every_attribute_under_its_node(path):
    graph = base64.b64decode(read_metadata(path).native_graph)
    before, after = onnx.load_from_string(graph), onnx.load_from_string(as_one_node(graph))
    [node] = after.graph.node
    held = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    for number, inner in enumerate(before.graph.node):
        assert held[f"{number}.type"] == inner.op_type.encode()
        assert all(held[f"{number}.{own.name}"] == onnx.helper.get_attribute_value(own) for own in inner.attribute)
    assert (after.graph.input, after.opset_import) == (before.graph.input, before.opset_import)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("2.type", "Graph", "no operator Graph"),
        ("2.inputs", [0, 999], "node 2 takes value 999, which none before it makes"),
        ("2.inputs", [0], "input 1 is missing"),
        ("2.inputs", [0, 1], "input 1 has the element type 7, not 1"),
        ("2.output_count", 9, "node 2 has 9 outputs"),
        ("results", [0, 1, 2, 3], "output 0 is not a value of its own"),
        ("input_count", -1, "cannot have -1 inputs"),
    ],
)
def test_bad_wiring_is_refused(path, monkeypatch, name, value, message):
    def miswired(graph, adapted):
        model = onnx.load_from_string(as_one_node(graph))
        [attribute] = (own for own in model.graph.node[0].attribute if own.name == name)
        attribute.CopyFrom(onnx.helper.make_attribute(name, value))
        return model.SerializeToString()

    monkeypatch.setattr(native_session, "as_one_node", miswired)
    with pytest.raises(QwenOnnxError, match=message):
        NativeRunner(path, read_metadata(path), Loading())


def test_a_graph_that_is_cut_short_is_refused(path):
    metadata = read_metadata(path)
    with pytest.raises(QwenOnnxError, match="cannot load the native graph"):
        NativeRunner(path, replace(metadata, native_graph=metadata.native_graph[:400]), Loading())
