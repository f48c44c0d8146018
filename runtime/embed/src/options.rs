//! What a caller may ask, checked. The names and the rules are those of Python's `Model`.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Result;
use crate::text::json::{Object, is_true};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_LENGTH: usize = 256;
const MAX_TOOLS: usize = 1024;
const MAX_BIAS: f64 = 100.0;
const PYTHON_ONLY: [&str; 5] = ["draft", "cache_dir", "cache_dir_bytes", "cache_salt", "user"];

/// An object whose fields are taken one by one, so that any that is left can be refused. Null means not given.
pub struct Fields(Object);

impl Fields {
    pub fn of(value: Value, label: &str) -> Result<Self> {
        match value {
            Value::Object(object) => Ok(Self(object)),
            _ => bail!("{label} must be a JSON object"),
        }
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str, wanted: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        T::deserialize(&value).map(Some).map_err(|_| error!("{name} must be {wanted}, not {:.40}", value.to_string()))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, "a string")
    }

    fn one_of(&mut self, name: &str, known: &[&str]) -> Result<Option<String>> {
        match self.text(name)? {
            Some(text) if !known.contains(&&*text) => {
                bail!("{name} must be one of {}, not {text:.60}", known.join(", "))
            }
            text => Ok(text),
        }
    }

    fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name, "true or false")
    }

    fn number(&mut self, name: &str, wanted: &str, allowed: impl Fn(f64) -> bool) -> Result<Option<f64>> {
        match self.take(name, wanted)? {
            Some(number) if !allowed(number) => bail!("{name} must be {wanted}, not {number}"),
            number => Ok(number),
        }
    }

    fn between(&mut self, name: &str, least: f64, most: f64) -> Result<Option<f32>> {
        let number =
            self.number(name, &format!("a number, from {least:?} to {most:?}"), |x| least <= x && x <= most)?;
        Ok(number.map(|x| x as f32))
    }

    /// 3.0 will do for 3, since JSON does not tell them apart.
    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let wanted = match range.clone().into_inner() {
            (least, usize::MAX) => format!("a whole number, {least} or more"),
            (least, most) => format!("a whole number, from {least} to {most}"),
        };
        let number = self.number(name, &wanted, |x| x >= 0.0 && x.fract() == 0.0 && range.contains(&(x as usize)))?;
        Ok(number.map(|x| x as usize))
    }

    pub fn prompt(&mut self) -> Result<Value> {
        match (self.value("prompt"), self.value("messages")) {
            (Some(prompt), None) => Ok(prompt),
            (None, Some(messages)) if messages[0].is_object() => Ok(messages),
            (None, Some(_)) => bail!("messages must be a list of objects, and not empty"),
            _ => bail!("a request needs either prompt or messages"),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        for name in PYTHON_ONLY {
            let is_off = self.value(name).is_none_or(|value| value == false);
            ensure!(is_off, "{name} is not supported by this library, only by the Python runtime");
        }
        let unknown: Vec<&str> = self.0.keys().map(String::as_str).collect();
        ensure!(unknown.is_empty(), "unknown option {:.200}", unknown.join(", "));
        Ok(())
    }
}

pub struct Loading {
    pub threads: Option<usize>,
    pub device: Option<String>,
    pub context: Option<usize>,
    pub slots: usize,
    pub kernels: String,
    pub cache_type: Option<String>,
    pub cache_bytes: Option<usize>,
    pub adapters: HashMap<String, String>,
    pub image_tokens: usize,
    pub image_paths: bool,
    pub cuda_graph: bool,
    pub onnxruntime: Option<PathBuf>,
}

impl Loading {
    pub fn read(mut fields: Fields) -> Result<Self> {
        let asked = Self {
            threads: fields.count("threads", 1..=1024)?,
            device: fields.one_of("device", &["cpu", "cuda", "webgpu"])?,
            context: fields.count("context", 2..=usize::MAX)?,
            slots: fields.count("slots", 1..=1024)?.unwrap_or(8),
            kernels: fields.one_of("kernels", &["auto", "gpu", "native", "stock"])?.unwrap_or("auto".into()),
            cache_type: fields.one_of("cache_type", &["fp32", "fp16", "int8"])?,
            cache_bytes: fields.count("cache_bytes", 1..=usize::MAX)?,
            adapters: fields.take("adapters", "an object of names and paths")?.unwrap_or_default(),
            image_tokens: fields.count("image_tokens", 1..=usize::MAX)?.unwrap_or(1024),
            image_paths: fields.flag("image_paths")?.unwrap_or(true),
            cuda_graph: fields.flag("cuda_graph")?.unwrap_or(true),
            onnxruntime: fields.take("onnxruntime", "a path")?,
        };
        fields.finish().map(|()| asked)
    }
}

#[derive(Clone, Copy)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
}

#[derive(Clone, PartialEq)]
pub enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone)]
pub struct Options {
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f32)>,
    pub max_new_tokens: usize,
    pub min_tokens: usize,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub skip_special_tokens: Option<bool>,
    pub logprobs: Option<usize>,
    pub raw: bool,
    pub system: Option<String>,
    pub think: Option<bool>,
    pub thinking_budget: Option<usize>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    pub json_schema: Option<Object>,
    pub regex: Option<String>,
    pub continue_final_message: bool,
    pub chat_template_kwargs: Object,
    pub allow_control_tokens: bool,
    pub speculate: bool,
    pub adapter: Option<String>,
    pub progress: bool,
    pub drop_turns: bool,
}

impl Options {
    /// The caller's over the checkpoint's `defaults`.
    pub fn read(mut fields: Fields, defaults: &Object) -> Result<Self> {
        let mut variables: Object = fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
        let enable_thinking = variables.shift_remove("enable_thinking");
        let options = Self {
            sampling: sampling(&mut fields, defaults)?,
            seed: match fields.0.get("seed").and_then(Value::as_u64) {
                Some(_) => fields.take("seed", "")?, // with all of its bits
                None => fields.count("seed", 0..=usize::MAX)?.map(|seed| seed as u64),
            },
            logit_bias: logit_bias(fields.take("logit_bias", "an object")?.unwrap_or_default())?,
            max_new_tokens: fields.count("max_new_tokens", 1..=usize::MAX)?.unwrap_or(1024),
            min_tokens: fields.count("min_tokens", 0..=usize::MAX)?.unwrap_or(0),
            stop: match fields.0.get("stop") {
                Some(Value::String(_)) => Vec::from_iter(fields.text("stop")?),
                _ => fields.take("stop", "a string, or a list of them")?.unwrap_or_default(),
            },
            stop_token_ids: (fields.take::<Vec<Value>>("stop_token_ids", "a list")?.iter().flatten())
                .map(|id| token_id("stop_token_ids", id))
                .collect::<Result<_>>()?,
            ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
            skip_special_tokens: fields.flag("skip_special_tokens")?,
            logprobs: match fields.0.get("logprobs") {
                Some(Value::Bool(_)) => fields.flag("logprobs")?.and_then(|wanted| wanted.then_some(0)),
                _ => fields.count("logprobs", 0..=20)?,
            },
            raw: fields.flag("raw")?.unwrap_or(false),
            system: fields.text("system")?,
            think: match fields.flag("think")? {
                None => Fields(Map::from_iter(enable_thinking.map(|given| ("think".into(), given)))).flag("think")?,
                think => think,
            },
            thinking_budget: fields.count("thinking_budget", 0..=usize::MAX)?,
            tools: fields.take("tools", "a list")?.unwrap_or_default(),
            tool_choice: tool_choice(fields.value("tool_choice"))?,
            parallel_tool_calls: fields.flag("parallel_tool_calls")?.unwrap_or(true),
            json_schema: fields.take("json_schema", "an object")?,
            regex: fields.text("regex")?,
            continue_final_message: fields.flag("continue_final_message")?.unwrap_or(false),
            chat_template_kwargs: variables,
            allow_control_tokens: fields.flag("allow_control_tokens")?.unwrap_or(false),
            speculate: fields.flag("speculate")?.unwrap_or(true),
            adapter: fields.text("adapter")?,
            progress: fields.flag("progress")?.unwrap_or(false),
            drop_turns: fields.flag("drop_turns")?.unwrap_or(false),
        };
        fields.finish()?;
        options.check().map(|()| options)
    }

    fn check(&self) -> Result<()> {
        let fits = |text: &String| (1..=MAX_STOP_LENGTH).contains(&text.chars().count());
        ensure!(
            self.stop.len() <= MAX_STOP_STRINGS && self.stop.iter().all(fits),
            "stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
        );
        let (least, most, tools) = (self.min_tokens, self.max_new_tokens, self.tools.len());
        ensure!(least <= most, "min_tokens is {least}, but at most {most} may be generated");
        ensure!(self.json_schema.is_none() || self.regex.is_none(), "give json_schema or regex, not both");
        for name in ["add_generation_prompt", "messages", "strftime_now", "tools"] {
            ensure!(!self.chat_template_kwargs.contains_key(name), "chat_template_kwargs cannot set {name}");
        }
        ensure!(tools <= MAX_TOOLS, "there are {tools} tools, and the limit is {MAX_TOOLS}");
        for function in self.functions() {
            let is_schema = function["parameters"].is_object() || !is_true(&function["parameters"]);
            ensure!(is_schema, "the parameters of a tool must be a JSON schema, as an object");
            ensure!(function["name"].is_string(), "each of the tools needs a function with a name");
        }
        let is_possible = !self.must_call() || self.callable_functions().next().is_some();
        ensure!(is_possible, "tool_choice asks for a call, but no such tool is given");
        Ok(())
    }

    pub fn check_ids(&self, size: usize) -> Result<()> {
        let biased = self.logit_bias.iter().map(|(id, _)| ("logit_bias", id));
        for (name, &id) in biased.chain(self.stop_token_ids.iter().map(|id| ("stop_token_ids", id))) {
            ensure!((id as usize) < size, "{name} has {id}, which is no token id from 0 to {}", size - 1);
        }
        Ok(())
    }

    pub fn functions(&self) -> impl Iterator<Item = &Value> {
        self.tools.iter().map(function_of)
    }

    pub fn callable_functions(&self) -> impl Iterator<Item = &Value> {
        self.functions().filter(|function| match &self.tool_choice {
            ToolChoice::Named(name) => function["name"] == *name,
            _ => true,
        })
    }

    pub fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub fn offers_tools(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }

    pub fn constrained(&self) -> bool {
        let strict = self.functions().any(|function| is_true(&function["strict"]));
        let calls = self.must_call() || strict || !self.parallel_tool_calls;
        self.json_schema.is_some() || self.regex.is_some() || (self.offers_tools() && calls)
    }
}

/// With or without OpenAI's wrapper around it.
pub fn function_of(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

fn sampling(fields: &mut Fields, defaults: &Object) -> Result<Sampling> {
    let given = |name: &str| fields.0.get(name).and_then(Value::as_f64);
    let filtered = given("top_k") > Some(0.0) || given("min_p") > Some(0.0) || given("top_p").is_some_and(|p| p < 1.0);
    let mut defaults = defaults.clone();
    // Under a greedy default these filters would do nothing, so asking for one turns sampling on.
    if filtered && !defaults.get("temperature").is_some_and(is_true) {
        defaults.insert("temperature".into(), 1.into());
    }
    if given("temperature") == Some(0.0) {
        defaults.remove("presence_penalty"); // this one is advice for sampling, and transformers has none
    }
    for (name, default) in defaults {
        let value = fields.value(&name).unwrap_or(default);
        fields.0.insert(name, value);
    }
    let top_k = fields.number("top_k", "a whole number; 0 and -1 are off", |k| k >= -1.0 && k.fract() == 0.0)?;
    Ok(Sampling {
        temperature: fields.number("temperature", "a number, 0 or more", |t| t >= 0.0)?.unwrap_or(0.0).min(1e30) as f32,
        top_k: top_k.unwrap_or(0.0) as usize,
        top_p: fields.number("top_p", "a number, above 0 and at most 1", |p| 0.0 < p && p <= 1.0)?.unwrap_or(1.0)
            as f32,
        min_p: fields.between("min_p", 0.0, 1.0)?.unwrap_or(0.0),
        repetition_penalty: fields.between("repetition_penalty", 1e-20, 1000.0)?.unwrap_or(1.0),
        presence_penalty: fields.between("presence_penalty", -2.0, 2.0)?.unwrap_or(0.0),
        frequency_penalty: fields.between("frequency_penalty", -2.0, 2.0)?.unwrap_or(0.0),
    })
}

fn logit_bias(given: Object) -> Result<Vec<(u32, f32)>> {
    let pair = |(id, bias): (String, Value)| match bias.as_f64() {
        Some(bias) if bias.abs() <= MAX_BIAS => Ok((token_id("logit_bias", &id.into())?, bias as f32)),
        _ => bail!("logit_bias must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}"),
    };
    given.into_iter().map(pair).collect()
}

fn token_id(option: &str, given: &Value) -> Result<u32> {
    let whole = given.as_f64().filter(|&x| f64::from(x as u32) == x).map(|x| x as u32);
    let id = whole.or_else(|| given.as_str()?.parse().ok());
    id.ok_or_else(|| error!("{option} has {:.40}, which is no token id", given.to_string()))
}

fn tool_choice(given: Option<Value>) -> Result<ToolChoice> {
    let Some(given) = given else { return Ok(ToolChoice::Auto) };
    Ok(match (given.as_str(), function_of(&given)["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (Some(name), _) | (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => bail!("tool_choice must be auto, none, required, or a tool or its name"),
    })
}
