//! What we read of a JSON schema ourselves. Callers send anything, so nothing here trusts a schema's form.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use serde_json::{Value, json};

use super::json::Object;
use crate::Result;

pub const TOO_COMPLEX: &str =
    "it is too complex to enforce; use fewer or smaller counted repeats, lengths and alternatives";
const MAX_DEPTH: usize = 256; // of objects and lists, with references followed
const MAX_VALUES: usize = 200_000;
const MAX_REPEATS: usize = 2048; // and groups, in one pattern: the work at a token can grow as their square
const MOST_STEPS: usize = 1024; // in listing one schema's branches
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const NOTES: [&str; 10] =
    ["$defs", "definitions", "$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"];
const IMPLIED_TYPES: [(&str, &[&str]); 4] = [
    ("object", &["properties", "additionalProperties", "patternProperties", "required"]),
    ("array", &["items", "prefixItems", "minItems", "maxItems"]),
    ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
    ("string", &["pattern", "minLength", "maxLength"]),
];

pub fn fields(value: &Value) -> impl DoubleEndedIterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn without(schema: &Value, keys: &[&str]) -> Value {
    fields(schema).filter(|(key, _)| !keys.contains(&key.as_str())).map(|(key, item)| (key, item.clone())).collect()
}

/// Walks as the compiler does: depth first, and into each reference once.
pub fn check_size(root: &Value) -> Result<()> {
    let (mut pending, mut followed, mut count, mut joins) = (vec![(root, 1)], HashSet::new(), 0, Vec::new());
    while let Some((value, depth)) = pending.pop() {
        ensure!(depth <= MAX_DEPTH, "the schema nests over {MAX_DEPTH} levels deep, counting through $ref; flatten it");
        let keyed = fields(&value["patternProperties"]).map(|(pattern, _)| pattern.as_str());
        value["pattern"].as_str().into_iter().chain(keyed).try_for_each(check_pattern)?;
        // Definitions come last, so that each is first met through a reference to it.
        let (defined, others): (Vec<_>, _) = fields(value).partition(|(key, _)| DEFINITIONS.contains(&key.as_str()));
        let referred = value["$ref"].as_str().filter(|&name| followed.insert(name)).and_then(|name| target(name, root));
        let inner: Vec<_> =
            defined.iter().chain(&others).map(|(_, item)| *item).chain(items(value)).chain(referred).collect();
        count += inner.len();
        ensure!(count <= MAX_VALUES, "the schema has over {MAX_VALUES} values; send a smaller one");
        pending.extend(inner.into_iter().map(|item| (item, depth + 1)));
        joins.extend(value.get("allOf").or(value.get("$ref")).map(|_| value));
    }
    let mut known = HashMap::new();
    let is_small = joins.into_iter().all(|value| alternatives(value, Some(root), &mut known) <= MAX_VALUES as f64);
    ensure!(is_small, "the constraint cannot be used: {TOO_COMPLEX}");
    Ok(())
}

/// The compiler multiplies out the alternatives of what it joins, and nothing can stop it once it has begun.
fn alternatives<'a>(schema: &'a Value, root: Option<&'a Value>, known: &mut HashMap<&'a str, f64>) -> f64 {
    let mut each = |key| Vec::from_iter(items(&schema[key]).iter().map(|part| alternatives(part, root, known)));
    let sum = |counts: Vec<f64>| counts.iter().sum::<f64>().max(1.0);
    let mut count = each("allOf").iter().product::<f64>() * sum(each("anyOf")) * sum(each("oneOf"));
    if let Some((name, root)) = schema["$ref"].as_str().zip(root) {
        if !known.contains_key(name) {
            known.insert(name, 1.0);
            let own = target(name, root).map_or(1.0, |part| alternatives(part, Some(root), known));
            known.insert(name, own);
        }
        count *= known[name];
    }
    let inner = fields(&schema["properties"]).map(|(_, part)| part).chain(schema.get("items"));
    count * inner.map(|part| alternatives(part, None, known)).fold(1.0, f64::max)
}

pub fn check_pattern(pattern: &str) -> Result<()> {
    let count = pattern.matches(['?', '*', '+', '{', '(']).count();
    ensure!(
        count <= MAX_REPEATS,
        "a pattern has {count} repeats and groups, and the limit is {MAX_REPEATS}; simplify it"
    );
    Ok(())
}

/// Those that are named, required ones included.
pub fn properties(schema: &Value) -> Object {
    let mut named = schema["properties"].as_object().cloned().unwrap_or_default();
    for name in required(schema) {
        named.entry(name).or_insert(true.into());
    }
    named
}

pub fn required(schema: &Value) -> Vec<String> {
    items(&schema["required"]).iter().filter_map(Value::as_str).map(String::from).collect()
}

/// The schemas of the properties that it invites but does not name: by pattern, and under None the rest.
pub fn others(schema: &Value) -> Vec<(Option<&str>, &Value)> {
    let mut found: Vec<_> =
        fields(&schema["patternProperties"]).map(|(key, inner)| (Some(key.as_str()), inner)).collect();
    let is_open = found.is_empty() && schema.get("properties").is_none();
    found.extend(
        schema.get("additionalProperties").or(is_open.then_some(&Value::Bool(true))).map(|inner| (None, inner)),
    );
    found.retain(|(_, inner)| **inner != false);
    found
}

pub fn property_of(schema: &Value, name: &str) -> Value {
    if let Some(named) = schema["properties"].get(name).filter(|named| **named != true) {
        return named.clone();
    }
    let (rest, may_match) =
        (others(schema), |pattern| regex::Regex::new(pattern).map_or(true, |own| own.is_match(name)));
    let matching: Vec<_> = rest.iter().filter(|(pattern, _)| pattern.is_some_and(may_match)).map(|(_, x)| x).collect();
    let unmatched = rest.iter().find(|(pattern, _)| pattern.is_none()).map_or(json!(true), |(_, inner)| json!(inner));
    if matching.is_empty() { unmatched } else { json!({"anyOf": matching}) }
}

/// The plain schemas of which a value must fit one: references are followed, and the parts of an allOf joined.
pub fn branches(schema: &Value, root: &Value) -> Vec<Value> {
    let mut found = Vec::new();
    let mut pending = VecDeque::from([(json!({}), vec![schema.clone()], vec![])]); // joined, to join, followed
    for _ in 0..MOST_STEPS {
        let Some((plain, parts, followed)) = pending.pop_front() else { break };
        let (part, rest) = (&parts[0], &parts[1..]);
        let key = ["nullable", "$ref", "allOf", "anyOf", "oneOf"].into_iter().find(|key| part.get(key).is_some());
        let (inner, own) = (&part[key.unwrap_or("")], without(part, key.as_slice()));
        let mut go_on = |plain: &Value, first: &[Value], reference: Option<&Value>| {
            let followed = followed.iter().chain(reference).cloned().collect::<Vec<Value>>();
            if pending.len() < MOST_STEPS {
                pending.push_back((plain.clone(), [first, rest].concat(), followed));
            }
        };
        match (key, inner) {
            (Some("nullable"), Value::Bool(true)) => {
                [own, json!({"type": "null"})].into_iter().for_each(|way| go_on(&plain, &[way], None))
            }
            (Some("$ref"), Value::String(name)) if !followed.contains(inner) => {
                go_on(&plain, &[own, target(name, root).cloned().unwrap_or_default()], Some(inner));
            }
            (Some(key @ ("allOf" | "anyOf" | "oneOf")), Value::Array(inner)) => {
                let ways = if key == "allOf" { vec![&inner[..]] } else { inner.chunks(1).take(MOST_STEPS).collect() };
                for way in ways.into_iter().filter(|way| key == "allOf" || way[0] != false) {
                    let is_needed = fields(&own).next().is_some() || way.is_empty() && rest.is_empty();
                    go_on(&plain, &[way, is_needed.then(|| own.clone()).as_slice()].concat(), None);
                }
            }
            (Some(_), _) => go_on(&plain, &[own], None),
            (None, _) => match joined(&plain, &own) {
                Some(both) if rest.is_empty() => found.push(both),
                Some(both) => go_on(&both, &[], None),
                None => {}
            },
        }
    }
    if found.is_empty() { vec![json!({})] } else { found }
}

/// A part of the root, with all that it refers to as definitions of its own.
pub fn standing_alone(part: &Value, root: &Value) -> Value {
    fn moved(value: &Value, root: &Value, references: &mut Vec<String>) -> Value {
        let mut copy = match value {
            Value::Array(items) => items.iter().map(|item| moved(item, root, references)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, item)| (key, moved(item, root, references))).collect(),
            other => other.clone(),
        };
        if let Some(name) = value["$ref"].as_str().filter(|name| target(name, root).is_some()) {
            let number = references.iter().position(|known| known == name).unwrap_or(references.len());
            references.extend((number == references.len()).then(|| name.into()));
            copy["$ref"] = format!("#/$defs/{number}").into();
        }
        copy
    }
    let (mut references, mut number) = (Vec::new(), 0);
    let mut alone = moved(&without(part, &NOTES), root, &mut references);
    while let Some(defined) = references.get(number).and_then(|name| target(name, root)) {
        let defined = if defined.is_object() { without(defined, &NOTES) } else { defined.clone() };
        alone["$defs"][number.to_string()] = moved(&defined, root, &mut references);
        number += 1;
    }
    alone
}

/// A tool's types, names and listed values alone, which can always be enforced. It takes those of any branch.
pub fn loosened_parameters(root: &Value) -> Value {
    let parts = branches(root, root);
    let mut one = parts[0].clone();
    if parts.len() > 1 {
        let mut named = json!({});
        for (name, inner) in parts.iter().flat_map(properties) {
            named[&name] = json!({"anyOf": ([items(&named[&name]["anyOf"]), &[inner]].concat())});
        }
        let mut needed = required(&parts[0]);
        needed.retain(|name| parts.iter().all(|part| required(part).contains(name)));
        let is_open = parts.iter().any(|part| !others(part).is_empty());
        one = json!({"properties": named, "required": needed, "additionalProperties": is_open});
    }
    let mut loose = loosened(&one, root, 4);
    loose["type"] = "object".into();
    loose
}

fn loosened(schema: &Value, root: &Value, depth: usize) -> Value {
    let types: Vec<_> = branches(schema, root).iter().map(types_of).collect();
    let all: BTreeSet<_> = types.iter().flatten().collect();
    let mut loose = if types.iter().any(BTreeSet::is_empty) { json!({}) } else { json!({"type": all}) };
    if depth == 0 {
        return loose;
    }
    if let values @ [_, ..] = listed_values(schema) {
        return json!({"enum": values});
    }
    let inner = properties(schema);
    if !inner.is_empty() || schema.get("properties").is_some() {
        loose["properties"] = inner.iter().map(|(name, part)| (name, loosened(part, root, depth - 1))).collect();
        loose["required"] = required(schema).into();
        loose["additionalProperties"] = (!others(schema).is_empty()).into();
    }
    if let Some(item) = schema.get("items") {
        loose["items"] = loosened(item, root, depth - 1);
    }
    loose
}

pub fn listed_values(schema: &Value) -> &[Value] {
    schema.get("const").map_or(items(&schema["enum"]), std::slice::from_ref)
}

/// The JSON types that a branch names or implies. Empty if any will do.
pub fn types_of(plain: &Value) -> BTreeSet<&'static str> {
    let listed: BTreeSet<_> = listed_values(plain).iter().map(type_name).collect();
    let implied = IMPLIED_TYPES.iter().filter(|(_, keys)| keys.iter().any(|key| plain.get(key).is_some()));
    let sources = [listed, named_types(plain), implied.map(|(name, _)| *name).collect()];
    sources.into_iter().find(|types| !types.is_empty()).unwrap_or_default()
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Tools that are written by hand also use capitals, and Python's names.
fn named_types(schema: &Value) -> BTreeSet<&'static str> {
    let known = |name: &Value| match name.as_str()?.to_lowercase().as_str() {
        "null" => Some("null"),
        "boolean" | "bool" => Some("boolean"),
        "integer" | "int" => Some("integer"),
        "number" | "float" => Some("number"),
        "string" | "str" => Some("string"),
        "array" | "list" => Some("array"),
        "object" | "dict" => Some("object"),
        _ => None,
    };
    items(&schema["type"]).iter().chain([&schema["type"]]).filter_map(known).collect()
}

/// What fits both, or None if nothing can. Limits that both set stay in an allOf.
fn joined(first: &Value, second: &Value) -> Option<Value> {
    let mut both =
        without(&fields(second).chain(fields(first)).map(|(key, item)| (key, item.clone())).collect(), &NOTES);
    let kinds = |schema| {
        let mut types = named_types(schema);
        types.extend(types.contains("number").then_some("integer"));
        types
    };
    for (key, theirs) in fields(second) {
        match key.as_str() {
            _ if both.get(key).is_none_or(|ours| ours == theirs) => {}
            "type" => both[key] = json!(&kinds(first) & &kinds(second)),
            "enum" => {
                both[key] = listed_values(first).iter().filter(|x| listed_values(second).contains(x)).cloned().collect()
            }
            "required" => both[key] = [required(first), required(second)].concat().into(),
            "properties" => {
                let mut named = properties(first);
                for (name, inner) in properties(second) {
                    named.entry(name).and_modify(|ours| *ours = json!({"allOf": [ours, inner]})).or_insert(inner);
                }
                both[key] = named.into();
            }
            _ => both["allOf"] = [items(&both["allOf"]), &[json!({key: theirs})]].concat().into(),
        }
    }
    (both["type"] != json!([]) && both["enum"] != json!([])).then_some(both)
}

/// What a pointer within the schema names, or a definition's anchor or id.
fn target<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    if reference == "#" || reference.starts_with("#/") {
        return root.pointer(&percent_encoding::percent_decode_str(&reference[1..]).decode_utf8_lossy());
    }
    let mut defined = DEFINITIONS.iter().flat_map(|key| fields(&root[key])).map(|(_, item)| item);
    defined.find(|item| {
        item["$id"] == reference || reference.strip_prefix('#').is_some_and(|name| item["$anchor"] == name)
    })
}
