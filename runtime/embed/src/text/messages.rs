//! Messages and tools, as callers give them, to the form that a model's template takes.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::json::{Object, as_json, as_text, is_true, read_leniently};
use super::parser::{CALL_END, CALL_START};
use super::parts::{Content, is_given, read_content, settled, text_part};
use super::prompts::content_of;
use crate::Result;
use crate::file::metadata::CallForm;
use crate::options::function_of;

const REASONING_KEYS: [&str; 2] = ["reasoning_content", "reasoning"]; // templates read one or the other
// For a model whose template has no tools. Without the example, one that was never trained on calls answers in words.
const BEFORE_FUNCTIONS: &str = "You have these functions:";
const AFTER_FUNCTIONS: &str = r#"If a function can answer the user, reply in JSON only, as in this example.
user
What time is it in Unspecified?
assistant
{"name": "get_time", "parameters": {"city": "Unspecified"}}"#;
const AFTER_RESULTS: &str = "Using this result, answer in words.";

/// A content is a string, or parts if it has images. Calls are whole, and what is null or empty is left out.
pub fn checked_messages(given: &[Value]) -> Result<Vec<Value>> {
    let asked = newest_question(given);
    given.iter().zip(0..).map(|(each, index)| checked_message(each, index, Some(index) != asked)).collect()
}

/// What the user has just sent. A fault there is refused; any other would end the conversation.
pub fn newest_question(messages: &[Value]) -> Option<usize> {
    let has_role = |index: usize, role| messages[index]["role"] == role;
    let mut turns = (0..messages.len()).rev().filter(|&n| !has_role(n, "system") && !has_role(n, "developer"));
    let last = turns.next().and_then(|last| if has_role(last, "assistant") { turns.next() } else { Some(last) });
    last.filter(|&n| has_role(n, "user") && (n == 0 || !has_role(n - 1, "tool")))
}

fn checked_content(given: &Value, role: &str, is_past: bool) -> Result<Content> {
    for key in ["function_call", "audio", "images", "tools"] {
        ensure!(!is_given(&given[key]), "{key} is not supported in a message");
    }
    let mut content = match &given["content"] {
        Value::Null if ["assistant", "tool"].contains(&role) => Content::default(),
        other => read_content(other, is_past && role != "system")?,
    };
    if content.parts.iter().all(|part| part["text"] == "") && !given["refusal"].is_null() {
        content.parts.push(text_part(given["refusal"].as_str().ok_or_else(|| error!("a refusal must be text"))?));
    }
    let may_show = ["user", "tool"].contains(&role) || content.parts.iter().all(|part| part["type"] == "text");
    ensure!(may_show, "only a user's message or a tool's result can hold an image");
    ensure!(content.reasoning.is_empty() || role == "assistant", "only an assistant's message can hold reasoning");
    content.reasoning = reasoning_of(given)?.unwrap_or(content.reasoning);
    Ok(content)
}

/// Under the names that DeepSeek, vLLM, ollama, OpenRouter and LiteLLM give it.
fn reasoning_of(message: &Value) -> Result<Option<String>> {
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
    let [first, second] = REASONING_KEYS.map(|key| text(&message[key]));
    let agree = first.is_none() || second.is_none() || first == second;
    ensure!(agree, "its reasoning and reasoning_content differ; give one of them");
    let blocks = ["reasoning_details", "thinking_blocks"].iter().map(|&key| &message[key]).find(|list| is_true(list));
    let listed = blocks.and_then(Value::as_array).into_iter().flatten();
    let joined: String = listed.filter_map(|block| text(&block["text"]).or_else(|| text(&block["thinking"]))).collect();
    Ok(first.or(second).or_else(|| text(&message["thinking"])).or_else(|| text(&joined.into())))
}

fn checked_message(given: &Value, index: usize, is_past: bool) -> Result<Value> {
    let role = match given["role"].as_str() {
        None => bail!("message {index} needs a role and a content"),
        Some("developer") => "system",
        Some(role @ ("system" | "user" | "assistant" | "tool")) => role,
        Some(role) => bail!("message {index} has role '{role:.40}'; use system, user, assistant or tool"),
    };
    let content = checked_content(given, role, is_past).map_err(|cause| error!("message {index}: {cause}"))?;
    let mut message = without_nulls(given);
    message.insert("role".into(), role.into());
    if let Some(calls) = message.shift_remove("tool_calls").filter(is_true) {
        let calls = calls.as_array().filter(|_| role == "assistant");
        let calls =
            calls.ok_or_else(|| error!("message {index}: tool_calls must be a list, in an assistant's message"))?;
        let calls = calls.iter().zip(0..).map(|(call, number)| checked_call(call, index, number));
        message.insert("tool_calls".into(), calls.collect::<Result<_>>()?);
    }
    if !content.reasoning.is_empty() {
        message.extend(REASONING_KEYS.map(|key| (key.into(), content.reasoning.as_str().into())));
    }
    let may_be_empty = |key: &str| ["name", "function_call", "audio"].contains(&key) || REASONING_KEYS.contains(&key);
    message.retain(|key, value| !may_be_empty(key) || is_given(value));
    message.insert("content".into(), settled(&content.parts));
    Ok(message.into())
}

pub fn checked_tool(given: &Value) -> Value {
    let mut tool = without_nulls(given);
    if let Some(function) = tool.get_mut("function") {
        *function = without_nulls(function).into();
    }
    tool.into()
}

/// Messages that the template will show. Only one that has calls, or is the result of one, changes.
pub fn in_form(mut message: Value, form: Option<CallForm>) -> Vec<Value> {
    let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")) else {
        if let Some(id) = message.get_mut("tool_call_id") {
            *id = id_in_form(id, form);
        }
        return vec![message];
    };
    let Some(form) = form else {
        let texts = calls.iter().map(|call| format!("{CALL_START}\n{}\n{CALL_END}", as_json(&call["function"])));
        message["content"] = after_content(&message, texts).into();
        return vec![message];
    };
    let calls: Vec<_> = calls.into_iter().map(|call| call_in_form(call, form)).collect();
    let turn = |(number, group): (usize, &[Value])| {
        let mut turn = message.clone();
        if number > 0 || !form.with_content {
            turn["content"] = json!(form.with_content.then_some(""));
        }
        turn["tool_calls"] = group.into();
        turn
    };
    let words = (!form.with_content && !content_of(&message).is_empty()).then(|| message.clone());
    words.into_iter().chain(calls.chunks(if form.several { calls.len() } else { 1 }).enumerate().map(turn)).collect()
}

/// The tools, their calls and their results become plain turns.
pub fn with_described_tools(messages: &[Value], tools: &Value) -> Vec<Value> {
    let described = |tool| {
        let mut function = without_nulls(function_of(tool));
        function.shift_remove("strict");
        as_json(&function.into())
    };
    let functions: Vec<_> = tools.as_array().into_iter().flatten().map(described).collect();
    let mut instructions = format!("{BEFORE_FUNCTIONS}\n{}\n\n{AFTER_FUNCTIONS}", functions.join("\n"));
    let turn = |run: &[Value]| {
        if run[0]["role"] == "tool" {
            let mut parts = Vec::new();
            for content in run.iter().map(|result| &result["content"]) {
                parts.push(text_part("The function returned: "));
                parts.extend(content.as_array().cloned().unwrap_or_else(|| vec![text_part(&as_text(content))]));
                parts.push(text_part("\n"));
            }
            parts.push(text_part(&format!("\n{AFTER_RESULTS}")));
            return json!({"role": "user", "content": settled(&parts)});
        } else if run[0]["content"].is_array() {
            return json!({"role": run[0]["role"], "content": run[0]["content"]});
        }
        let calls = run[0]["tool_calls"].as_array().into_iter().flatten().map(function_of);
        let written = calls.map(|call| as_json(&json!({"name": call["name"], "parameters": call["arguments"]})));
        json!({"role": run[0]["role"], "content": after_content(&run[0], written)})
    };
    let mut turns: Vec<_> = messages.chunk_by(|a, b| a["role"] == "tool" && b["role"] == "tool").map(turn).collect();
    if turns[0]["role"] == "system" {
        instructions = format!("{}\n\n{instructions}", content_of(&turns.remove(0)));
    }
    turns.insert(0, json!({"role": "system", "content": instructions}));
    turns
}

fn after_content(message: &Value, lines: impl Iterator<Item = String>) -> String {
    let content = Some(content_of(message).to_owned()).filter(|text| !text.is_empty());
    content.into_iter().chain(lines).collect::<Vec<_>>().join("\n")
}

fn without_nulls(value: &Value) -> Object {
    let fields = value.as_object().into_iter().flatten();
    fields.filter(|(_, item)| !item.is_null()).map(|(key, item)| (key.clone(), item.clone())).collect()
}

/// OpenAI's form, or a bare name and arguments as an event has them. The arguments become an object.
fn checked_call(call: &Value, index: usize, number: usize) -> Result<Value> {
    let custom = json!({"name": call["custom"]["name"], "arguments": {"input": call["custom"]["input"]}});
    let function = if is_true(&call["function"]) { &call["function"] } else { call };
    let function = if call["type"] == "custom" && call["custom"].is_object() { &custom } else { function };
    ensure!(function["name"].is_string(), "tool call {number} of message {index} needs a function with a name");
    let mut arguments = function.get("arguments").unwrap_or(&function["parameters"]).clone();
    // Some clients encode them twice. What a model once got wrong is shown as it was.
    while let Some(decoded) = arguments.as_str().and_then(read_leniently) {
        arguments = decoded;
    }
    if !is_true(&arguments) || as_text(&arguments).trim().is_empty() {
        arguments = json!({});
    }
    let id = if is_true(&call["id"]) { call["id"].clone() } else { format!("call{index:03}{number:02}").into() };
    Ok(json!({"id": id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}))
}

fn call_in_form(mut call: Value, form: CallForm) -> Value {
    let arguments = &mut call["function"]["arguments"];
    if !form.any_arguments && !arguments.is_object() {
        *arguments = json!({"arguments": arguments});
    }
    if form.arguments_as_text {
        *arguments = as_text(arguments).into();
    }
    call["id"] = id_in_form(&call["id"], Some(form));
    call
}

fn id_in_form(given: &Value, form: Option<CallForm>) -> Value {
    let id = as_text(given);
    if form.is_none_or(|form| form.any_id) || pattern!("^[A-Za-z0-9]{9}$").is_match(&id) {
        return id.into();
    }
    format!("{:x}", Sha256::digest(format!("'{id}'")))[..9].into()
}
