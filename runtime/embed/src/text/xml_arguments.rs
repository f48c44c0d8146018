//! Read the `<parameter=name>value</parameter>` elements of a call. They hold only text, so the schema gives the types.

use serde_json::{Value, json};

use super::json::{Object, as_text, read_leniently, read_python};
use super::schema::{branches, listed_values, others, properties, property_of, required, type_name, types_of};

const END: &str = "</parameter>";

/// None if it is not a list of parameters.
pub fn read(text: &str, root: &Value) -> Option<Object> {
    let all = branches(root, root);
    let is_known = |name: &str| all.iter().any(|each| !others(each).is_empty() || properties(each).contains_key(name));
    let texts = split(text.trim_start(), is_known)?;
    let meant: Vec<_> = all.iter().filter(|branch| is_meant(branch, &texts, root)).cloned().collect();
    let argument = |(name, text): (String, Value)| {
        let known = if meant.is_empty() { &all } else { &meant }.iter().map(|branch| property_of(branch, &name));
        let known: Value = known.filter(|own| *own != true).collect();
        (name, typed(&as_text(&text), &branches(&json!({"anyOf": known}), root)))
    };
    Some(texts.into_iter().map(argument).collect())
}

/// Models sometimes leave out an end tag. Then the value runs to another known name, or to the end.
fn split(mut rest: &str, is_known: impl Fn(&str) -> bool) -> Option<Object> {
    let (start_tag, mut texts) = (pattern!(r"(\n?)[ \t]*<parameter=([^<>\n]+)>"), Object::new());
    while !rest.is_empty() {
        let start = start_tag.captures(rest).filter(|found| found.get_match().start() == 0)?;
        let (name, text) = (&start[2], &rest[start[0].len()..]);
        let close = pattern!(r"(</parameter>\s*)(?:<parameter=|\z)").captures(text).and_then(|found| found.get(1));
        let (mut is_closed, mut gap) = (close.is_some(), close.map_or(text.len()..text.len(), |tag| tag.range()));
        for inner in start_tag.captures_iter(&text[..gap.start]) {
            let (tag, other) = (inner.get_match(), &inner[2]);
            let is_new = is_known(other) && other != name && !texts.contains_key(other);
            let in_a_line = text.starts_with('\n') && inner[1].is_empty();
            // A tag is only quoted if it has an end tag of its own, or if the real one follows.
            let is_quoted =
                text[tag.end()..gap.start].contains(END) || text[gap.start..].contains(tag.as_str().trim_start());
            if is_new && !in_a_line && !is_quoted {
                (is_closed, gap) = (false, tag.start() + inner[1].len()..tag.start());
                break;
            }
        }
        let value = &text[..gap.start];
        if !is_closed && (value.contains(END) || value.contains("<function=")) {
            return None; // where it ends is anyone's guess
        }
        let value = value.strip_prefix('\n').unwrap_or(value);
        texts.insert(name.into(), value.strip_suffix('\n').unwrap_or(value).into());
        rest = &text[gap.end..];
    }
    Some(texts)
}

/// Of several forms of the arguments, those that are required or have listed values tell which.
fn is_meant(branch: &Value, texts: &Object, root: &Value) -> bool {
    let is_possible = |(name, text): (&String, &Value)| {
        let own = branches(&property_of(branch, name), root);
        own.iter().any(|each| listed_values(each).is_empty() || fits(&typed(&as_text(text), &own), each))
    };
    texts.iter().all(is_possible) && required(branch).iter().all(|name| texts.contains_key(name))
}

fn typed(text: &str, branches: &[Value]) -> Value {
    let (itself, listed) =
        (json!(text), Vec::from_iter(branches.iter().filter(|b| !listed_values(b).is_empty()).cloned()));
    if listed.iter().any(|branch| fits(&itself, branch)) {
        return itself;
    }
    let may_be_text = branches.iter().any(|branch| fits(&itself, branch));
    for value in readings(text.trim(), !may_be_text) {
        if let Some(branch) = if value.is_string() { &listed } else { branches }.iter().find(|each| fits(&value, each))
        {
            let is_spelt_otherwise = |x: &f64| x.fract() == 0.0 && (value.is_f64() || *x == 0.0); // as 7.0 and -0 are
            let whole = value.as_f64().filter(is_spelt_otherwise).filter(|_| types_of(branch).contains("integer"));
            return whole.and_then(|x| read_leniently(&format!("{:.0}", x + 0.0))).unwrap_or(value);
        }
    }
    if may_be_text || listed.iter().any(|branch| types_of(branch).contains("string")) {
        return itself;
    }
    readings(text.trim(), false).into_iter().next().unwrap_or(itself) // the tool can say what is wrong with it
}

/// What it may stand for, the likeliest first. Only `loosely` do 007 and no stand for anything.
fn readings(text: &str, loosely: bool) -> Vec<Value> {
    let is_python = loosely || text.starts_with(['[', '{']) || ["True", "False", "None"].contains(&text);
    let digits = pattern!(r"(\d)_(\d)").replace_all(text, "$1$2");
    let whole = digits.parse().ok().and_then(serde_json::Number::from_i128).map(Value::Number);
    let number = whole.or_else(|| digits.parse::<f64>().map(Value::from).ok());
    let number = number.filter(|number| loosely && number.is_number());
    let mut found = Vec::new();
    for value in [read_leniently(text), number, is_python.then(|| read_python(text)).flatten()].into_iter().flatten() {
        found.push(value.clone());
        if let (true, Some(inner)) = (loosely, value.as_str()) {
            return [found, readings(inner.trim(), true)].concat(); // it was encoded twice
        }
    }
    found.extend(loosely.then(|| match text.to_lowercase().as_str() {
        "true" | "yes" | "1" => json!(true),
        "false" | "no" | "0" => json!(false),
        "null" | "none" | "" => Value::Null,
        _ => json!(text),
    }));
    found
}

/// By its type and any listed values.
fn fits(value: &Value, branch: &Value) -> bool {
    let (listed, types, number) = (listed_values(branch), types_of(branch), value.as_f64());
    if !listed.is_empty() {
        return listed.iter().any(|item| item == value || number.is_some() && item.as_f64() == number);
    }
    let is_whole = number.is_some_and(|x| x.fract() == 0.0);
    types.is_empty()
        || types.contains(type_name(value))
        || is_whole && (types.contains("integer") || types.contains("number"))
}
