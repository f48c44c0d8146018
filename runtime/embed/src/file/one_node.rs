//! Rewrite a native graph as one node, which the kernels run by themselves. `native/ort/graph.cpp` has the form.

use std::collections::HashMap;

use super::GRAPH;
use super::protobuf::{Message, bytes_field, number_field};

// Field numbers, from onnx.proto.
const NAME: u64 = 1;
const GRAPH_NODE: u64 = 1;
const GRAPH_INPUT: u64 = 11;
const GRAPH_OUTPUT: u64 = 12;
const NODE_INPUT: u64 = 1;
const NODE_OUTPUT: u64 = 2;
const NODE_TYPE: u64 = 4;
const NODE_ATTRIBUTE: u64 = 5;
const NODE_DOMAIN: u64 = 7;
const ATTRIBUTE_KIND: u64 = 20;

const ADAPTER_INPUTS: [(&[u8], u64); 2] = [(b"adapters", 2), (b"adapter_spans", 7)]; // of uint8, and of int64
const FIRST_ADAPTER_INPUT: usize = 3; // native/ort/adapted.h

/// With `adapted`, the graph and each of its products take the adapters' two inputs too.
pub fn as_one_node(model: &[u8], adapted: bool) -> Option<Vec<u8>> {
    let model = Message::parse(model)?;
    let more = ADAPTER_INPUTS.iter().filter(|_| adapted).flat_map(|&(name, element)| {
        let tensor = bytes_field(2, &bytes_field(1, &number_field(1, element)));
        bytes_field(GRAPH_INPUT, &[bytes_field(NAME, name), tensor].concat())
    });
    let graph: Vec<u8> = model.first(GRAPH)?.iter().copied().chain(more).collect();
    let (graph, mut products) = (Message::parse(&graph)?, 0..);
    let names = |side| graph.all(side).map(|value| Message::parse(value)?.first(NAME)).collect::<Option<Vec<_>>>();
    let (inputs, outputs) = (names(GRAPH_INPUT)?, names(GRAPH_OUTPUT)?);
    let mut numbers: HashMap<&[u8], usize> = inputs.iter().copied().zip(0..).collect();
    let mut attributes =
        vec![integer("input_count", inputs.len()), integer("node_count", graph.all(GRAPH_NODE).count())];
    for (index, node) in graph.all(GRAPH_NODE).enumerate() {
        let node = Message::parse(node)?;
        attributes.push(attribute(&format!("{index}.type"), 3, bytes_field(4, node.first(NODE_TYPE)?)));
        let mut own: Vec<_> = node.all(NODE_INPUT).collect();
        if adapted && ["Product", "NormedProduct"].contains(&node.text(NODE_TYPE)?) {
            own.resize(FIRST_ADAPTER_INPUT, b"");
            own.extend(ADAPTER_INPUTS.map(|(name, _)| name));
            attributes.push(integer(&format!("{index}.adapted"), products.next()?));
        }
        attributes.push(values(&format!("{index}.inputs"), own.into_iter(), &numbers)?);
        attributes.push(integer(&format!("{index}.output_count"), node.all(NODE_OUTPUT).count()));
        for own in node.all(NODE_ATTRIBUTE) {
            // A field that comes again replaces the first.
            let name = format!("{index}.{}", Message::parse(own)?.text(NAME)?);
            attributes.push([own, &bytes_field(NAME, name.as_bytes())].concat());
        }
        for name in node.all(NODE_OUTPUT) {
            numbers.insert(name, numbers.len());
        }
    }
    attributes.push(values("results", outputs.iter().copied(), &numbers)?);
    let mut whole = [bytes_field(NODE_TYPE, b"Graph"), bytes_field(NODE_DOMAIN, b"qwen_onnx")].concat();
    whole.extend(inputs.iter().flat_map(|name| bytes_field(NODE_INPUT, name)));
    whole.extend(outputs.iter().flat_map(|name| bytes_field(NODE_OUTPUT, name)));
    whole.extend(attributes.iter().flat_map(|attribute| bytes_field(NODE_ATTRIBUTE, attribute)));
    Some(model.replacing(GRAPH, &graph.replacing(GRAPH_NODE, &whole)))
}

fn integer(name: &str, value: usize) -> Vec<u8> {
    attribute(name, 2, number_field(3, value as u64))
}

fn values<'a>(name: &str, names: impl Iterator<Item = &'a [u8]>, numbers: &HashMap<&[u8], usize>) -> Option<Vec<u8>> {
    let number = |name: &[u8]| if name.is_empty() { Some(u64::MAX) } else { Some(*numbers.get(name)? as u64) }; // -1
    let fields: Option<Vec<_>> = names.map(|name| Some(number_field(8, number(name)?))).collect();
    Some(attribute(name, 7, fields?.concat()))
}

fn attribute(name: &str, kind: u64, held: Vec<u8>) -> Vec<u8> {
    [bytes_field(NAME, name.as_bytes()), number_field(ATTRIBUTE_KIND, kind), held].concat()
}
