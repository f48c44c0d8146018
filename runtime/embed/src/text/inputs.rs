//! The ids that an embedder or a reranker is fed. `docs/reference/retrieval.md` has the forms.

use serde_json::{Value, json};

use super::json::as_text;
use super::prompts::{Encoder, check_size};
use super::template;
use super::vocabulary::Vocabulary;
use crate::Result;
use crate::file::metadata::Metadata;

const UNLIKE_TEXTS: [&str; 2] = ["0", "1 2 3 4"]; // sentence-transformers finds a template's ending with these

/// A text that passes `limit` tokens is refused, or cut if `truncate`. What follows it is always kept.
pub struct Inputs<'a> {
    encoder: &'a Encoder,
    metadata: &'a Metadata,
    vocabulary: &'a Vocabulary,
    limit: usize,
    truncate: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(encoder: &'a Encoder, limit: usize, truncate: bool) -> Result<Self> {
        Ok(Self { encoder, metadata: &encoder.metadata, vocabulary: encoder.vocabulary()?, limit, truncate })
    }

    /// Each is a string or token ids.
    pub fn texts(&self, texts: &[Value], instruction: Option<&str>, name: Option<&str>) -> Result<Vec<Vec<u32>>> {
        ensure!(instruction.is_none() || name.is_none(), "give instruction or prompt_name, not both");
        let prompt = match instruction {
            Some(text) => format!("Instruct: {}\nQuery:", self.escaped(&text.into(), "the instruction")?),
            None => self.prompt(name)?,
        };
        let Metadata { bos_ids, end_ids, input_template, .. } = self.metadata;
        let ending = (!input_template.is_empty()).then(|| self.ending(&prompt, &["user"], instruction)).transpose()?;
        let encode = |(text, index): (&Value, usize)| {
            let label = &format!("text {index}");
            let ids = match (text, &ending) {
                (Value::Array(ids), _) => {
                    let is_plain = instruction.is_none() && name.is_none();
                    ensure!(is_plain, "token ids are fed as they are, so they take no instruction or prompt_name");
                    self.encoder.given_ids(ids)?
                }
                (_, Some(_)) => self.rendered(&prompt, &[("user", &self.escaped(text, label)?)])?,
                (_, None) => {
                    let ids = self.vocabulary.tokenize_escaped(&(prompt.clone() + &self.escaped(text, label)?))?;
                    return self.fit(bos_ids, &ids, end_ids, label);
                }
            };
            if let Some(ending) = &ending {
                return self.with_ending(&ids, ending, label);
            }
            let ids = ids.strip_prefix(&bos_ids[..]).unwrap_or(&ids);
            self.fit(bos_ids, ids.strip_suffix(&end_ids[..]).unwrap_or(ids), end_ids, label)
        };
        texts.iter().zip(0..).map(encode).collect()
    }

    pub fn pairs(&self, query: &str, documents: &[Value], instruction: Option<&str>) -> Result<Vec<Vec<u32>>> {
        let query = self.escaped(&query.into(), "the query")?;
        let instruction = instruction.map(|text| self.escaped(&text.into(), "the instruction")).transpose()?;
        let encode = match self.metadata.input_format.as_str() {
            "" => self.in_parts(query, instruction)?,
            "pair" => self.side_by_side(instruction.map_or_else(|| self.prompt(None), Ok)? + &query)?,
            _ => self.in_template(query, instruction)?,
        };
        let labelled = documents.iter().enumerate().map(|(index, text)| (text, format!("document {index}")));
        labelled.map(|(text, label)| encode(&self.escaped(text, &label)?, &label)).collect()
    }

    fn in_parts(&self, query: String, instruction: Option<String>) -> Result<Encode<'_>> {
        let part = |name| self.metadata.prompts.get(name).map(as_text).unwrap_or_default();
        let (before, after) = (self.vocabulary.tokenize(&part("before"))?, self.vocabulary.tokenize(&part("after"))?);
        let [form, default] = ["pair", "instruction"].map(|name| self.vocabulary.escape_text(&part(name), &[]));
        let instruction = instruction.unwrap_or(default);
        let pair = move |document: &str| {
            let value = |found: &regex::Captures| match &found[1] {
                "query" => query.clone(),
                "instruction" => instruction.clone(),
                _ => document.into(),
            };
            self.vocabulary.tokenize_escaped(&pattern!(r"\{(query|instruction|document)\}").replace_all(&form, value))
        };
        self.check_query(before.len() + pair("")?.len() + after.len())?;
        Ok(Box::new(move |document, label| self.fit(&before, &pair(document)?, &after, label)))
    }

    fn in_template(&self, query: String, instruction: Option<String>) -> Result<Encode<'_>> {
        let prompt = instruction.clone().map_or_else(|| self.prompt(None), Ok)?;
        let ending =
            self.ending(&prompt, &["query", "document"], instruction.as_deref().filter(|text| !text.is_empty()))?;
        let pair = move |document: &str| self.rendered(&prompt, &[("query", &query), ("document", document)]);
        self.check_query(pair("")?.len())?;
        Ok(Box::new(move |document, label| self.with_ending(&pair(document)?, &ending, label)))
    }

    /// As a tokenizer joins two texts. The longer is cut first, and each may keep half of the room.
    fn side_by_side(&self, query: String) -> Result<Encode<'_>> {
        let Metadata { bos_ids, separator_ids, end_ids, .. } = self.metadata;
        let (first, fixed) =
            (self.vocabulary.tokenize_escaped(&query)?, bos_ids.len() + separator_ids.len() + end_ids.len());
        self.check_query(fixed + first.len())?;
        Ok(Box::new(move |document, label| {
            let (second, room) = (self.vocabulary.tokenize_escaped(document)?, self.limit - fixed);
            let share = if first.len() > second.len() { room.div_ceil(2) } else { room / 2 };
            let kept =
                if self.truncate { self.cut(&first, share.max(room.saturating_sub(second.len()))) } else { &first };
            self.fit(&[bos_ids, kept, separator_ids].concat(), &second, end_ids, label)
        }))
    }

    fn prompt(&self, name: Option<&str>) -> Result<String> {
        let (prompts, name) = (&self.metadata.prompts, name.filter(|name| !name.is_empty()));
        let name = name.unwrap_or(&self.metadata.default_prompt);
        let known = Vec::from_iter(prompts.keys().cloned()).join(", ");
        ensure!(name.is_empty() || prompts.contains_key(name), "this model has no prompt '{name}'; it has: {known}");
        Ok(prompts.get(name).map(as_text).unwrap_or_default())
    }

    /// The contents are by role, and a prompt is the system message.
    fn rendered(&self, prompt: &str, contents: &[(&str, &str)]) -> Result<Vec<u32>> {
        let message = |&(role, text): &(&str, &str)| match self.metadata.input_format.as_str() {
            "structured" => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            _ => json!({"role": role, "content": text}),
        };
        let system = (!prompt.is_empty()).then_some(("system", prompt));
        let defaults = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", false.into())];
        let mut variables: super::json::Object = defaults.into_iter().map(|(key, value)| (key.into(), value)).collect();
        variables.extend(self.metadata.special_tokens.clone().into_iter().chain(self.metadata.input_variables.clone()));
        variables.insert("messages".into(), system.iter().chain(contents).map(message).collect());
        self.vocabulary.tokenize_escaped(&template::render(&self.metadata.input_template, &variables)?)
    }

    /// The ids that end the template's text, whatever is put in it.
    fn ending(&self, prompt: &str, roles: &[&str], instruction: Option<&str>) -> Result<Vec<u32>> {
        let with = |prompt, text| self.rendered(prompt, &Vec::from_iter(roles.iter().map(|&role| (role, text))));
        let [short, long] = UNLIKE_TEXTS;
        let has_place = instruction.is_none() || with(short, short)? != with(long, short)?;
        ensure!(has_place, "this model's template has no place for an instruction; leave it out");
        let (one, other) = (with(prompt, short)?, with(prompt, long)?);
        let shared = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
        Ok(if shared < one.len().min(other.len()) { one[one.len() - shared..].into() } else { Vec::new() })
    }

    /// A template's ids have their ending already, and it is put back if they are cut.
    fn with_ending(&self, ids: &[u32], ending: &[u32], label: &str) -> Result<Vec<u32>> {
        let (kept, count, limit) = (self.fit(&[], ids, &[], label)?, ending.len(), self.limit);
        if kept.len() == ids.len() {
            return Ok(kept);
        }
        ensure!(count < limit, "the template's ending alone takes {count} of {limit} tokens");
        Ok([&kept[..limit - count], ending].concat())
    }

    fn fit(&self, before: &[u32], ids: &[u32], after: &[u32], label: &str) -> Result<Vec<u32>> {
        let (fixed, limit) = (before.len() + after.len(), self.limit);
        let total = fixed + ids.len();
        ensure!(total > 0, "{label} is empty");
        let fits = total <= limit || self.truncate && fixed < limit;
        ensure!(fits, ContextFull: "{label} makes {total} tokens, and the context is {limit}; split it, or set truncate");
        self.encoder.checked([before, self.cut(ids, limit - fixed), after].concat())
    }

    fn cut<'b>(&self, ids: &'b [u32], room: usize) -> &'b [u32] {
        let count = ids.len().min(room);
        if self.metadata.truncation_side == "left" { &ids[ids.len() - count..] } else { &ids[..count] }
    }

    fn check_query(&self, taken: usize) -> Result<()> {
        ensure!(
            taken < self.limit,
            "the query and its prompt take {taken} of {} tokens; shorten the query",
            self.limit
        );
        Ok(())
    }

    fn escaped(&self, text: &Value, label: &str) -> Result<String> {
        let text = text.as_str().ok_or_else(|| error!("{label} must be a string"))?;
        check_size(text.chars().count(), label).map(|()| self.vocabulary.escape_text(text, &[]))
    }
}

/// Takes an escaped document, and its label for errors.
type Encode<'a> = Box<dyn Fn(&str, &str) -> Result<Vec<u32>> + 'a>;
