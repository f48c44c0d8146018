//! The ways in which models write a tool call.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::json::{Object, as_text, is_true, with_controls_escaped};
use super::xml_arguments;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Object,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum CallStyle {
    /// Qwen2.5 and Qwen3: `{"name": "f", "arguments": {...}}`
    #[default]
    Json,
    /// Llama 3: `{"name": "f", "parameters": {...}}`, with no markers
    BareJson,
    /// Qwen3-Coder and Qwen3.5: `<function=f><parameter=k>value</parameter></function>`, a part on each line
    Xml,
}

impl CallStyle {
    /// Whether a call stands between markers. If not, calls are the whole answer.
    pub fn is_tagged(self) -> bool {
        self != Self::BareJson
    }
}

pub struct CallReader {
    pub style: CallStyle,
    pub functions: Object, // each tool's parameters, by its name
}

impl CallReader {
    pub fn may_be_call(&self, body: &str) -> bool {
        let (opening, body) = (if self.style == CallStyle::Xml { "<function=" } else { "{" }, body.trim_start());
        opening.starts_with(body) || body.starts_with(opening)
    }

    /// Empty, unless all of the text can be read.
    pub fn read(&self, body: &str) -> Vec<ToolCall> {
        let calls = match self.style {
            CallStyle::Xml => self.xml_call(body.trim()).map(|call| vec![call]),
            _ => json_calls(&with_controls_escaped(body.trim())),
        };
        // With no markers, other JSON is an answer.
        let is_meant = |call: &ToolCall| self.style.is_tagged() || self.functions.contains_key(&call.name);
        calls.filter(|calls| calls.iter().all(is_meant)).unwrap_or_default()
    }

    fn xml_call(&self, body: &str) -> Option<ToolCall> {
        let found = pattern!(r"(?s)^<function=([^<>\n]+)>(.*)</function>$").captures(body)?;
        let arguments = xml_arguments::read(&found[2], self.functions.get(&found[1]).unwrap_or(&json!({})))?;
        Some(ToolCall { name: found[1].into(), arguments })
    }
}

pub fn functions_of<'a>(functions: impl Iterator<Item = &'a Value>) -> Object {
    functions.map(|function| (as_text(&function["name"]), parameters_of(function))).collect()
}

/// A tool that leaves out its parameters has none.
pub fn parameters_of(function: &Value) -> Value {
    let none = || json!({"type": "object", "properties": {}, "additionalProperties": false});
    function.get("parameters").filter(|given| is_true(given)).cloned().unwrap_or_else(none)
}

fn json_calls(mut rest: &str) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while !rest.is_empty() {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        calls.push(json_call(values.next()?.ok()?)?);
        rest = rest[values.byte_offset()..].trim_start();
        rest = rest.strip_prefix(';').unwrap_or(rest).trim_start();
    }
    Some(calls)
}

fn json_call(call: Object) -> Option<ToolCall> {
    let given: Vec<_> = ["arguments", "parameters"].iter().filter_map(|&key| call.get(key)).collect();
    if given.is_empty() && call.keys().any(|key| !["name", "type", "id"].contains(&key.as_str())) {
        return None; // the arguments are somewhere else
    }
    let mut arguments = Object::new();
    for part in given {
        let part = match part.as_str() {
            None | Some("") => part.clone(),
            Some(text) => serde_json::from_str(text).ok()?,
        };
        match part {
            part if part.is_null() || part == "" || part == json!({}) => {}
            Value::Object(part) if arguments.is_empty() || part == arguments => arguments = part,
            _ => return None,
        }
    }
    Some(ToolCall { name: call.get("name")?.as_str()?.into(), arguments })
}
