//! JSON as Python writes it, which is what models were trained on, and as models write it.

use serde_json::Value;

pub type Object = serde_json::Map<String, Value>;

/// Python's truth.
pub fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

pub fn as_json(value: &Value) -> String {
    Layout { indent: None, separators: [", ".into(), ": ".into()] }.write(value, 0)
}

/// A string as it is, and anything else as JSON.
pub fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| as_json(value), String::from)
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub struct Layout {
    pub indent: Option<String>,
    pub separators: [String; 2], // after an item, and after a key
}

impl Layout {
    pub fn write(&self, value: &Value, depth: usize) -> String {
        let line = |depth| self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        let member = |(key, item): (&String, _)| quoted(key) + &self.separators[1] + &self.write(item, depth + 1);
        let (open, parts, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if is_true(value) => {
                ('[', items.iter().map(|x| self.write(x, depth + 1)).collect(), ']')
            }
            Value::Object(fields) if is_true(value) => ('{', fields.iter().map(member).collect(), '}'),
            Value::Number(number) if number.is_f64() => return python_float(number.as_f64().unwrap_or_default()),
            _ => return value.to_string(),
        };
        let between = self.separators[0].clone() + &line(depth + 1);
        format!("{open}{}{}{}{close}", line(depth + 1), parts.join(&between), line(depth))
    }
}

/// Python's exponents have a sign and two digits.
pub fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
}

/// Models put real newlines in strings.
pub fn with_controls_escaped(text: &str) -> String {
    let escape = |control: &regex::Captures| format!("\\u{:04x}", control[0].as_bytes()[0]);
    let string = |found: &regex::Captures| pattern!(r"[\x00-\x1f]").replace_all(&found[0], escape).into_owned();
    pattern!(r#""(?s:[^"\\]|\\.)*""#).replace_all(text, string).into()
}

pub fn read_leniently(text: &str) -> Option<Value> {
    serde_json::from_str(&with_controls_escaped(text)).ok()
}

/// Lists, tuples and dictionaries as Python prints them, perhaps with JSON's words and commas at their ends.
pub fn read_python(text: &str) -> Option<Value> {
    let part = |found: &regex::Captures| match &found[0] {
        "True" => "true".into(),
        "False" => "false".into(),
        "None" => "null".into(),
        "(" => "[".into(),
        string if string.starts_with(['"', '\'']) => {
            let respell = |piece: &regex::Captures| match &piece[0] {
                "\"" => "\\\"".into(),
                "\\'" => "'".into(),
                other => other.replace("\\x", "\\u00"),
            };
            format!("\"{}\"", pattern!(r#"\\.|""#).replace_all(&string[1..string.len() - 1], respell))
        }
        end => if end.ends_with('}') { "}" } else { "]" }.to_string(),
    };
    let parts = pattern!(r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\b(?:True|False|None)\b|\(|(?:,\s*)?[)\]}]"#);
    read_leniently(&parts.replace_all(text, part))
}
