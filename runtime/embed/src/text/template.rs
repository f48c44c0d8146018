//! Jinja as transformers sets it up, with a limit on a template's work.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::value::ValueKind::{Iterable, Map, Seq};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::json::{Layout, Object, python_float};
use crate::Result;

const FUEL: u64 = 1 << 23; // each pays for an instruction, or for making 64 bytes
const MAX_CHARACTERS: usize = 1 << 24;

pub fn render(source: &str, variables: &Object) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("valid"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(super::methods::call);
    environment.add_filter("tojson", to_json);
    // Where minijinja's own differ from Python's.
    environment.add_filter("string", |state: &State, value: &Value| pay_for(state, value, 0).map(|()| printed(value)));
    environment.set_formatter(|out, state, value| match value.kind() {
        minijinja::value::ValueKind::Number | Map | Seq => {
            pay_for(state, value, 0).and_then(|()| Ok(out.write_str(&printed(value))?))
        }
        _ => minijinja::escape_formatter(out, state, value),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.len().is_some());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    // {% generation %} marks text for training, and changes nothing in a prompt.
    let source = pattern!(r"(\{%[-+]?\s*)generation\b").replace_all(source, "${1}if true");
    let source = pattern!(r"(\{%[-+]?\s*)endgeneration\b").replace_all(&source, "${1}endif");
    let source = pattern!(r"\r\n?").replace_all(&source, "\n");
    let text =
        environment.render_str(&source, converted(&variables.clone().into())).map_err(|cause| match cause.kind() {
            ErrorKind::SyntaxError => error!("the chat template is not valid Jinja: {cause}"),
            ErrorKind::OutOfFuel => error!(
                "the chat template failed on these messages: it loops for too long, or makes too many characters; \
             send fewer messages, or mend the template"
            ),
            _ => error!("the chat template failed on these messages: {cause}"),
        })?;
    let fits = text.chars().count() <= MAX_CHARACTERS;
    ensure!(fits, "the chat template failed on these messages: it makes over {MAX_CHARACTERS} characters");
    Ok(text)
}

/// By hand, since serde cannot carry a whole number past 64 bits from one to the other.
fn converted(value: &serde_json::Value) -> Value {
    match value {
        serde_json::Value::Number(number) => match number.as_i128() {
            Some(whole) => i64::try_from(whole).map_or(whole.into(), Value::from),
            None => number.as_f64().into(),
        },
        serde_json::Value::Array(items) => items.iter().map(converted).collect(),
        serde_json::Value::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, item)| (key.as_str(), converted(item))))
        }
        other => minijinja::value::Serde(other).into(),
    }
}

fn printed(value: &Value) -> String {
    let text = value.to_string();
    let respell = |found: &regex::Captures| found[0].parse().map_or(found[0].to_owned(), python_float);
    // Strings are matched so that they are passed over. Only floats are spelt otherwise than in Python.
    let parts = pattern!(r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+(?:\.\d+)?e-?\d+|\d+\.\d+"#);
    if value.as_str().is_some() { text } else { parts.replace_all(&text, respell).into() }
}

/// Python's json.dumps. Jinja's own filter escapes for HTML and sorts keys; models were trained on neither.
fn to_json(state: &State, value: Value, named: Kwargs) -> std::result::Result<String, Error> {
    pay_for(state, &value, 0)?;
    if value.is_undefined() {
        return Err(failure("tojson was given an undefined value"));
    }
    let mut value = serde_json::to_value(&value).map_err(failure)?;
    if named.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = named.get::<Option<u8>>("indent")?.map(|width| " ".repeat(width.into()));
    let separators = match named.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| failure("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let mut text = Layout { indent, separators }.write(&value, 0);
    if named.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        let escape =
            |found: &regex::Captures| String::from_iter(found[0].encode_utf16().map(|n| format!("\\u{n:04x}")));
        text = pattern!(r"[^\x00-\x7e]").replace_all(&text, escape).into();
    }
    named.assert_all_used().map(|()| text)
}

/// Before a value is printed, since a template can make one that holds a list a billion times over.
fn pay_for(state: &State, value: &Value, depth: usize) -> std::result::Result<(), Error> {
    state.consume_fuel(1 + value.as_str().map_or(0, |text| text.len() as u64 / 16))?;
    match value.kind() {
        _ if depth > 256 => Err(failure("a value nests too deeply")),
        Map => value.try_iter()?.try_for_each(|key| pay_for(state, &value.get_item(&key)?, depth + 1)),
        Seq | Iterable => value.try_iter()?.try_for_each(|item| pay_for(state, &item, depth + 1)),
        _ => Ok(()),
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
