//! The tokenizer, and keeping control tokens that users type from becoming real ones.
//!
//! A typed one passes through the template as a number that nobody can guess. The template's own then take other
//! names, which are all that a second list of added tokens knows them by.

use std::collections::{BTreeMap, HashMap, HashSet};

use regex::{Captures, Regex};
use serde_json::Value;
use tokenizers::{AddedToken, AddedVocabulary, Model, OffsetType, PreTokenizer, Tokenizer};

use super::parser::MARKERS;
use crate::Result;
use crate::file::metadata::Metadata;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    pub added: BTreeMap<u32, AddedToken>,
    pub special: HashSet<u32>,
    pub markers: Vec<String>,      // an answer may hold these
    framing: HashSet<u32>,         // the special ones that frame a conversation, and carry no answer
    control: HashMap<String, u32>, // these give a conversation its structure; other added tokens are just words
    any_control: Regex,
    typed: String,
    real: String,
    escaped: Regex,
}

impl Vocabulary {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let unreadable =
            |cause: &dyn std::fmt::Display| error!(DamagedFile: "the tokenizer in this export cannot be read: {cause}");
        let tokenizer: Tokenizer = metadata.tokenizer.parse().map_err(|cause| unreadable(&cause))?;
        let added: BTreeMap<_, _> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        let templates = [&metadata.chat_template, &metadata.tool_chat_template, &metadata.input_template];
        let (mut control, mut all_special, mut framing) = (HashMap::new(), HashSet::new(), HashSet::new());
        let mut markers = Vec::from(MARKERS.map(String::from));
        for (&id, AddedToken { content, special, .. }) in &added {
            let is_marker = MARKERS.contains(&content.as_str());
            let is_tag =
                pattern!(r"^(<.+>|\[.+\])$").is_match(content) && templates.iter().any(|t| t.contains(content));
            if *special || is_marker || is_tag || content.starts_with("<|") {
                control.insert(content.clone(), id);
            }
            if *special && !is_marker {
                all_special.insert(id);
                let is_named = metadata.stop_ids.contains(&id)
                    || metadata.special_tokens.values().any(|name| name == content)
                    || templates.iter().any(|template| template.contains(content));
                if is_framing(content, is_named) {
                    framing.insert(id);
                } else {
                    markers.push(content.clone());
                }
            }
        }
        let mut names: Vec<&String> = control.keys().collect();
        names.sort_by_key(|name| std::cmp::Reverse(name.len()));
        let names: Vec<_> = names.into_iter().map(|name| regex::escape(name)).chain([r"[^\s\S]".into()]).collect();
        let any_control = Regex::new(&names.join("|")).map_err(|cause| unreadable(&cause))?;
        let [typed, real] = [(); 2].map(|()| (10_u128.pow(30) + (rand::random::<u128>() >> 32)).to_string());
        let escaped = Regex::new(&format!("{typed}([0-9]{{8}})")).expect("a valid pattern");
        Ok(Self {
            tokenizer,
            added,
            special: all_special,
            markers,
            framing,
            control,
            any_control,
            typed,
            real,
            escaped,
        })
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(untokenizable)?.get_ids().into())
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, false).unwrap_or_default()
    }

    pub fn name_of(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.control.get(name).copied().filter(|id| self.special.contains(id))
    }

    /// The names of the tokens that have no text in a reply.
    pub fn hidden(&self, skip_special_tokens: Option<bool>) -> HashMap<u32, String> {
        let ids = skip_special_tokens.map_or(Some(&self.framing), |skip| skip.then_some(&self.special));
        ids.into_iter().flatten().map(|id| (*id, self.added[id].content.clone())).collect()
    }

    /// The control token that the text begins with, unless that is a marker.
    pub fn leading_id(&self, text: &str) -> Option<u32> {
        let found =
            self.any_control.find(text).filter(|found| found.start() == 0 && !MARKERS.contains(&found.as_str()));
        found.map(|found| self.control[found.as_str()])
    }

    pub fn escape_text(&self, text: &str, allowed: &[String]) -> String {
        self.renamed(text, &self.typed, allowed)
    }

    pub fn escape(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape_text(text, &[]).into(),
            Value::Array(items) => items.iter().map(|item| self.escape(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, x)| (self.escape_text(key, &[]), self.escape(x))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn tokenize_escaped(&self, text: &str) -> Result<Vec<u32>> {
        if !text.contains(&self.typed) {
            let ids = self.tokenize(text)?;
            let is_control =
                |id: &&u32| self.added.get(id).is_some_and(|token| self.control.contains_key(&token.content));
            // Or else a lookalike was normalized to a token.
            if ids.iter().filter(is_control).count() <= self.any_control.find_iter(text).count() {
                return Ok(ids);
            }
        }
        let name = |found: &Captures| found[1].parse().ok().and_then(|id| self.name_of(id)).unwrap_or_default();
        let renamed = self.renamed(text, &self.real, &[]);
        self.tokenize_renamed(&self.escaped.replace_all(&renamed, name)).map_err(untokenizable)
    }

    fn renamed(&self, text: &str, prefix: &str, kept: &[String]) -> String {
        let alias = |found: &Captures| match &found[0] {
            name if kept.iter().any(|each| each == name) => name.into(),
            name => format!("{prefix}{:08}", self.control[name]),
        };
        self.any_control.replace_all(text, alias).into()
    }

    /// The tokenizer's own steps, over its one model, so that the vocabulary is not copied.
    fn tokenize_renamed(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let (model, normalizer) = (self.tokenizer.get_model(), self.tokenizer.get_normalizer());
        let rename = |token: &AddedToken| match self.control.contains_key(&token.content) {
            true => AddedToken { content: self.renamed(&token.content, &self.real, &[]), ..token.clone() }
                .single_word(false)
                .normalized(false),
            false => token.clone(),
        };
        let (mut second, renamed) = (AddedVocabulary::new(), Vec::from_iter(self.added.values().map(rename)));
        second.add_tokens(renamed.clone(), model, normalizer)?;
        let own_ids = renamed.iter().map(|token| second.token_to_id(&token.content, model));
        let original: HashMap<_, _> = own_ids.zip(self.added.keys().copied()).collect();
        let mut pieces = second.extract_and_normalize(normalizer, text);
        if let Some(splitter) = self.tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| model.tokenize(piece.get()))?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::None)?;
        Ok(encoding.get_ids().iter().map(|&id| *original.get(&Some(id)).unwrap_or(&id)).collect())
    }
}

fn is_framing(name: &str, is_named: bool) -> bool {
    let usual = pattern!(r"pad\b|reserved|endoftext|_of_text|im_(start|end)|vision_|header_id|eo[mt]_id|python_tag");
    (is_named || usual.is_match(name)) && !pattern!(r"^<\|(object_ref|box|quad)_(start|end)\|>$").is_match(name)
}

fn untokenizable(cause: tokenizers::Error) -> crate::Error {
    error!("the text cannot be tokenized: {cause}")
}
