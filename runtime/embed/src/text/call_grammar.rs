//! The body of a call, in llguidance's Lark. Arguments come in any order: a model that is held to one loses some.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::calls::CallStyle;
use super::json::{Object, as_json, as_text, quoted};
use super::schema::{self, branches, fields, listed_values, properties, required, standing_alone, types_of};
use crate::Result;

const BITS: usize = 63; // of a rule's parameter, which notes the arguments that have come
const PLAIN_OBJECT: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
const XML_TEXT: &str = r"~/(?s:.*)<\/parameter>(?s:.*)/ & ~/((?s:.*)\n)?<parameter=(?s:.*)/";

/// How a style writes the keys of an object.
struct Syntax {
    spell: fn(&str) -> String,
    any_key: &'static str,
    after_key: &'static str,
    ends: [&'static str; 2], // of a value: before another key, and at the object's close
}

const JSON: Syntax = Syntax {
    spell: |key| quoted(key)[1..quoted(key).len() - 1].into(),
    any_key: r#"/[^"\\\x00-\x1f]+/"#,
    after_key: "\": ",
    ends: [r#"", \"""#, r#""}""#],
};
const XML: Syntax = Syntax {
    spell: |key| key.into(),
    any_key: r"/[^<>\n]+/",
    after_key: ">\n",
    ends: [r"/\n(<\/parameter>\n)?<parameter=/", r#""\n</parameter>\n</function>""#],
};

pub fn json_rule(mut schema: Value, strict: bool) -> Result<String> {
    schema::check_size(&schema)?;
    make_counts_whole(&mut schema, "");
    // One fixed layout: given free whitespace, a small model can write it for ever.
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": !strict});
    Ok(format!("%json {}", as_json(&schema)))
}

/// JSON Schema takes 12.0 for 12, and many clients write every number so. The compiler does not.
fn make_counts_whole(value: &mut Value, key: &str) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, item)| make_counts_whole(item, name)),
        Value::Array(items) => items.iter_mut().for_each(|item| make_counts_whole(item, "")),
        Value::Number(_) if pattern!("^(min|max)(Length|Items|Properties|Contains)$").is_match(key) => {
            if let Some(count) = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0) {
                *value = (count as u64).into();
            }
        }
        _ => {}
    }
}

/// The first is named `rule`.
pub fn call_rules(style: CallStyle, rule: &str, name: &str, root: &Value, strict: bool) -> Result<Vec<String>> {
    schema::check_size(root)?;
    let own = &format!("{rule}a");
    let (first, arguments) = if style == CallStyle::Xml {
        (format!("{rule}: {} {own}", quoted(&format!("<function={name}>\n"))), xml_arguments(own, root, strict)?)
    } else {
        let key = if style == CallStyle::Json { "arguments" } else { "parameters" };
        let start = quoted(&format!(r#"{{"name": {}, "{key}": "#, quoted(name)));
        (format!(r#"{rule}: {start} {own} "}}""#), json_arguments(own, root, strict)?)
    };
    Ok([vec![first], arguments].concat())
}

/// A strict tool's keys keep the schema's order, and so do those of a schema that is more than a list of them.
fn json_arguments(rule: &str, root: &Value, strict: bool) -> Result<Vec<String>> {
    let all = branches(root, root);
    let is_plain = all.len() == 1 && fields(&all[0]).all(|(key, _)| PLAIN_OBJECT.contains(&key.as_str()));
    if strict || !is_plain || properties(&all[0]).len() < 2 {
        return Ok(vec![format!("{rule}: {}", json_rule(with_default(root, "type", "object".into()), strict)?)]);
    }
    let values = |name: &str, schema: &Value| {
        let ends = JSON.ends.iter().enumerate().map(|(index, end)| format!("{name}_{index}: {name} {end}"));
        Ok([format!("{name}: {}", json_rule(standing_alone(schema, root), strict)?)].into_iter().chain(ends).collect())
    };
    let plain = with_default(&all[0], "additionalProperties", true.into());
    let first = format!(r#"{rule}: "{{\"" {rule}_0{}"#, if required(&plain).is_empty() { r#" | "{}""# } else { "" });
    Ok([vec![first], members(&format!("{rule}_0"), &plain, &JSON, values)?].concat())
}

/// Up to the end of the function.
fn xml_arguments(rule: &str, root: &Value, strict: bool) -> Result<Vec<String>> {
    let (mut forms, mut rules) = (Vec::new(), Vec::new());
    for (index, plain) in branches(root, root).iter().enumerate() {
        let own =
            members(&format!("{rule}_{index}"), plain, &XML, |name, schema| xml_values(name, schema, root, strict))?;
        forms.extend((!own.is_empty()).then(|| format!(r#""<parameter=" {rule}_{index}"#)));
        forms.extend(required(plain).is_empty().then(|| r#""</function>""#.into()));
        rules.extend(own);
    }
    Ok([vec![format!("{rule}: {}", forms.join(" | "))], rules].concat())
}

/// One or more of an object's keys and values: the required ones, and each named one at most once.
///
/// Given a rule's name and a value's schema, `values` writes a rule NAME_INDEX for each of the ways to end.
fn members(
    rule: &str,
    plain: &Value,
    syntax: &Syntax,
    values: impl Fn(&str, &Value) -> Result<Vec<String>>,
) -> Result<Vec<String>> {
    let mut named: Object = required(plain).into_iter().map(|key| (key, Value::Null)).collect(); // these come first
    let needed = named.len();
    named.extend(properties(plain));
    named.retain(|_, inner| *inner != false);
    let key_of = |key: &str| quoted(&((syntax.spell)(key) + syntax.after_key));
    let mut members: Vec<_> = named.iter().map(|(key, inner)| (key_of(key), inner)).collect();
    let (mut rules, others) = (Vec::new(), schema::others(plain));
    for &(pattern, inner) in &others {
        let mut limits = vec![syntax.any_key.to_owned()];
        for other in
            others.iter().filter_map(|(other, _)| *other).filter(|&other| pattern.is_none_or(|own| own == other))
        {
            limits.push(format!("{}{}", if pattern.is_none() { "~" } else { "" }, searched(other)?));
        }
        let keys: Vec<_> = named.keys().map(|key| quoted(&(syntax.spell)(key))).collect();
        limits.extend((!keys.is_empty()).then(|| format!("~({})", keys.join(" | "))));
        let terminal = format!("{rule}k{}", members.len()).to_uppercase();
        rules.push(format!("{terminal}: ({}) {}", limits.join(" & "), quoted(syntax.after_key)));
        members.push((terminal, inner));
    }
    let in_order = needed.saturating_sub(BITS); // required ones that no bit is left for
    let (noted, needed) = (named.len().saturating_sub(in_order).min(BITS), needed - in_order);
    let (mut first, mut ways) = (Vec::new(), Vec::new());
    for (index, (key, inner)) in members.iter().enumerate() {
        let own = format!("{rule}v{index}");
        rules.extend(values(&own, inner)?);
        let Some(bit) = index.checked_sub(in_order) else {
            first.push(format!("{key} {own}_0"));
            continue;
        };
        let when = |condition: bool, test: String| if condition { test } else { "true".into() };
        let after = if bit < noted { format!("set_bit({bit})") } else { "_".into() };
        let unused = when(bit < noted, format!("bit_clear({bit})"));
        let more = when(members.len() - in_order == noted, format!("bit_count_lt(_, {})", noted.saturating_sub(1)));
        let done = when(needed > 0, format!("bit_count_ge([0:{needed}], {})", needed - usize::from(bit < needed)));
        ways.push(format!("{key} {own}_0 {rule}r::{after} %if and({unused}, {more})"));
        ways.push(format!("{key} {own}_1 %if and({unused}, {done})"));
    }
    let heads = vec![format!("{rule}: {} {rule}r::0x0", first.join(" ")), format!("{rule}r::_ : {}", ways.join(" | "))];
    Ok(if ways.is_empty() { Vec::new() } else { [heads, rules].concat() })
}

/// Text is one terminal with its end, since the lexer takes the longest match and never goes back.
fn xml_values(rule: &str, schema: &Value, root: &Value, strict: bool) -> Result<Vec<String>> {
    let (mut texts, mut choices, mut rules) = (Vec::new(), Vec::new(), Vec::new());
    for (index, mut branch) in branches(schema, root).into_iter().enumerate() {
        let (mut types, mut words) = (types_of(&branch), listed_values(&branch).to_vec());
        if words.is_empty() {
            if types.is_empty() || types.remove("string") {
                let limits = if strict { text_limits(&branch)? } else { "/(?s:.*)/".into() };
                texts.push(format!("({XML_TEXT} & {limits})"));
            }
            words.extend(if types.remove("boolean") { vec![json!(true), json!(false)] } else { Vec::new() });
            words.extend(types.remove("null").then_some(Value::Null));
            if !types.is_empty() {
                branch["type"] = json!(types);
                choices.push(format!("{rule}j{index}"));
                rules.push(format!("{rule}j{index}: {}", json_rule(standing_alone(&branch, root), strict)?));
            }
        }
        for word in words {
            // Templates write these as Python does.
            let python = [(json!(true), "True"), (json!(false), "False"), (Value::Null, "None")];
            choices.extend(python.iter().filter(|(value, _)| *value == word).map(|(_, text)| quoted(text)));
            choices.push(quoted(&as_text(&word)));
        }
    }
    for (index, end) in XML.ends.iter().enumerate() {
        let mut ways = Vec::from_iter((!choices.is_empty()).then(|| format!("({}) {end}", choices.join(" | "))));
        if !texts.is_empty() {
            let terminal = format!("{rule}_{index}").to_uppercase();
            rules.push(format!("{terminal}: ({}) {end}", texts.join(" | ")));
            ways.push(terminal);
        }
        rules.push(format!("{rule}_{index}: {}", ways.join(" | ")));
    }
    Ok(rules)
}

/// What a string must match, where it is written with no quotes.
fn text_limits(schema: &Value) -> Result<String> {
    if let Some(key) = ["format", "allOf", "not", "if"].into_iter().find(|key| schema.get(key).is_some()) {
        bail!("this model writes strings bare, so {key} cannot be enforced; make the tool not strict");
    }
    let [least, most] =
        ["minLength", "maxLength"].map(|key| schema[key].as_f64().map(|count| (count as u64).to_string()));
    let length = format!("/(?s:.){{{},{}}}/", least.unwrap_or("0".into()), most.unwrap_or_default());
    let pattern = schema["pattern"].as_str().filter(|pattern| !pattern.is_empty());
    pattern.map_or(Ok(length.clone()), |pattern| Ok(format!("{length} & {}", searched(pattern)?)))
}

/// A schema's pattern may match anywhere, and a terminal must match all.
fn searched(pattern: &str) -> Result<String> {
    schema::check_pattern(pattern)?;
    let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let (after, pattern) = pattern.strip_suffix('$').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    Ok(format!("/{before}(?:{}){after}/", regex_to_lark(pattern, "")))
}

fn with_default(schema: &Value, key: &str, default: Value) -> Value {
    let mut copy = schema.clone();
    copy[key] = schema.get(key).cloned().unwrap_or(default);
    copy
}
