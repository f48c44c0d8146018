//! The grammar of a constrained reply, in llguidance's Lark. Markers are plain text in it, as they are to the parser.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::call_grammar::{call_rules, json_rule};
use super::calls::{CallStyle, parameters_of};
use super::json::{as_text, is_true};
use super::parser::{CALL_END, CALL_START, THINK_END, THINK_START};
use super::schema;
use crate::Result;
use crate::options::{Options, ToolChoice};

const MAX_REGEX_CHARACTERS: usize = 1 << 18;
const MAX_GRAMMAR_CHARACTERS: usize = 1 << 22;

/// `thinking` is whether the prompt has opened a think block. The `loose` tools keep only their types.
pub fn reply_grammar(options: &Options, style: CallStyle, thinking: bool, loose: &[&Value]) -> Result<Value> {
    let (mut rules, mut answers) = (vec!["TEXT: /(?s:.)*/".to_owned()], Vec::new());
    let is_free = !options.must_call() && options.json_schema.is_none() && options.regex.is_none();
    if !options.must_call() {
        answers.push("answer".into());
        rules.push(match (&options.json_schema, &options.regex) {
            (Some(schema), _) => format!("answer: {}", json_rule(schema.clone().into(), true)?),
            (_, Some(_)) => "answer: @pattern".into(),
            _ if style.is_tagged() => {
                format!("answer: TEXT | preamble rest_of_calls\npreamble[lazy]: TEXT \"{CALL_START}\"")
            }
            _ => r"answer: /\s*[^{\s](?s:.)*/".into(),
        });
    }
    if options.offers_tools() {
        rules.extend(rest_of_calls(options, style, loose)?);
        match style.is_tagged() {
            true if is_free => {}
            true => answers.push(format!("\"{CALL_START}\" rest_of_calls")),
            false => answers.push("rest_of_calls".into()),
        }
    }
    let mut thought = String::new();
    if thinking || options.think == Some(true) {
        thought = format!(r#"{} thought "\n\n""#, if thinking { String::new() } else { format!("\"{THINK_START}\"") });
        rules.push(format!("thought[lazy]: TEXT \"{THINK_END}\""));
    }
    let lark = format!("start: {thought} ({})\n{}", answers.join(" | "), rules.join("\n"));
    let count = lark.chars().count();
    ensure!(
        count <= MAX_GRAMMAR_CHARACTERS,
        "the schemas have {count} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
    );
    let mut grammars = vec![json!({"lark_grammar": lark})];
    if let Some(regex) = &options.regex {
        let count = regex.chars().count();
        ensure!(
            count <= MAX_REGEX_CHARACTERS,
            "the regex has {count} characters, and the limit is {MAX_REGEX_CHARACTERS}"
        );
        schema::check_pattern(regex)?;
        // llguidance does the quoting, so that a pattern cannot become grammar.
        grammars.push(json!({"name": "pattern", "lark_grammar": format!("start: /{}/", regex_to_lark(regex, ""))}));
    }
    Ok(json!({"grammars": grammars}))
}

/// What follows the first call's marker.
fn rest_of_calls(options: &Options, style: CallStyle, loose: &[&Value]) -> Result<Vec<String>> {
    let several =
        style.is_tagged() && options.parallel_tool_calls && !matches!(options.tool_choice, ToolChoice::Named(_));
    let names: Vec<_> = (0..options.callable_functions().count()).map(|index| format!("f{index}")).collect();
    let mut rules = vec![
        if several { format!(r#"rest_of_calls: call ("\n{CALL_START}" call)*"#) } else { "rest_of_calls: call".into() },
        if style.is_tagged() { format!(r#"call: "\n" body "\n{CALL_END}""#) } else { "call: body".into() },
        format!("body: {}", names.join(" | ")),
    ];
    for (rule, function) in names.iter().zip(options.callable_functions()) {
        let mut parameters = parameters_of(function);
        if loose.contains(&function) {
            parameters = schema::loosened_parameters(&parameters);
        }
        rules.extend(call_rules(style, rule, &as_text(&function["name"]), &parameters, is_true(&function["strict"]))?);
    }
    Ok(rules)
}
