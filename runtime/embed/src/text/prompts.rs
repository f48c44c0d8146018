//! A string, messages or token ids to the checked ids that the model is fed.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::images::{ImageReader, are_whole, take_images};
use super::json::{Object, is_true};
use super::messages::{checked_messages, checked_tool, in_form, with_described_tools};
use super::parser::{Start, THINK_END, THINK_START};
use super::parts::settled;
use super::pictures::Picture;
use super::template;
use super::vocabulary::Vocabulary;
use crate::Result;
use crate::file::metadata::{Metadata, Style};
use crate::options::{Loading, Options};

const MAX_CHARACTERS: usize = 1 << 21;
const MAX_MESSAGES: usize = 1 << 13;
const SLICE: usize = 1 << 16; // bytes that are tokenized at a time, to see if a long text can fit
const TOKENS_PER_CUT: usize = 32; // a cut between slices, or an escaped token, adds fewer than this

pub struct Encoded {
    pub ids: Vec<u32>,
    pub chat: bool,                      // whether the template made them
    pub start: Start,                    // where in a reply they end
    pub pictures: Vec<(usize, Picture)>, // each with its first token
}

pub struct Encoder {
    pub metadata: Arc<Metadata>,
    vocabulary: Option<Arc<Vocabulary>>,
    turn_end_ids: OnceLock<Vec<u32>>,
    images: Option<ImageReader>,
}

impl Encoder {
    pub fn new(metadata: Arc<Metadata>, asked: &Loading) -> Result<Self> {
        let vocabulary =
            (!metadata.tokenizer.is_empty()).then(|| Vocabulary::new(&metadata).map(Arc::new)).transpose()?;
        let (tokens, opens_paths) = (asked.image_tokens, asked.image_paths);
        let images =
            metadata.vision.map(|vision| ImageReader { vision, tokens, opens_paths, decoded: Default::default() });
        Ok(Self { metadata, vocabulary, turn_end_ids: OnceLock::new(), images })
    }

    pub fn vocabulary(&self) -> Result<&Arc<Vocabulary>> {
        self.vocabulary
            .as_ref()
            .ok_or_else(|| error!("this export has no tokenizer, so it takes and gives only token ids"))
    }

    pub fn style(&self) -> Result<&Style> {
        let missing = || error!("tools need a newer export: this file does not say how its model calls them");
        self.metadata.style.as_ref().ok_or_else(missing)
    }

    /// The token that follows an assistant's words. The oldest files do not list it.
    pub fn turn_end_ids(&self) -> &[u32] {
        let by_trial = || {
            let question = json!({"role": "user", "content": "?"});
            let messages = vec![question.clone(), json!({"role": "assistant", "content": "\u{e000}"}), question];
            let text = self.render(messages, Value::Null, Object::new()).ok()?;
            self.vocabulary.as_ref()?.leading_id(text.split_once('\u{e000}')?.1.trim_start())
        };
        self.turn_end_ids
            .get_or_init(|| self.metadata.turn_end_ids.clone().unwrap_or_else(|| Vec::from_iter(by_trial())))
    }

    /// Refuses a prompt that leaves no room in the context.
    pub fn encode(&self, prompt: &Value, options: &Options, context: usize) -> Result<Encoded> {
        let is_empty = prompt == "" || prompt.as_array().is_some_and(Vec::is_empty);
        ensure!(!is_empty, "the prompt is empty: it has 0 tokens and needs at least 1");
        let has_template = !self.metadata.chat_template.is_empty();
        let ids = match prompt {
            Value::String(text) if has_template && !options.raw => {
                return self.encode_chat(&[json!({"role": "user", "content": text})], options, context);
            }
            Value::Array(messages) if messages[0].is_object() => {
                let cause = if options.raw { "raw turns off" } else { "this model lacks" };
                ensure!(has_template && !options.raw, "messages need the chat template, which {cause}; give a string");
                return self.encode_chat(messages, options, context);
            }
            Value::String(text) => {
                refuse_chat_options(
                    options,
                    if options.raw { "a raw prompt" } else { "a model with no chat template" },
                )?;
                let (ids, bos) = (self.tokenize(text, false, context)?, &self.metadata.bos_ids);
                if ids.starts_with(bos) { ids } else { [&bos[..], &ids].concat() }
            }
            Value::Array(ids) => refuse_chat_options(options, "token ids").and_then(|()| self.given_ids(ids))?,
            _ => bail!("a prompt is a string, token ids or messages"),
        };
        let ending = self.vocabulary.as_ref().map(|vocabulary| vocabulary.decode(&ids[ids.len().saturating_sub(16)..]));
        Ok(Encoded {
            start: start_after(&ending.unwrap_or_default(), ""),
            ids: self.fitting(ids, context)?,
            chat: false,
            pictures: Vec::new(),
        })
    }

    pub fn given_ids(&self, given: &[Value]) -> Result<Vec<u32>> {
        let id = |given: &Value| given.as_u64().and_then(|id| id.try_into().ok()).ok_or_else(|| self.outside(given));
        self.checked(given.iter().map(id).collect::<Result<_>>()?)
    }

    pub fn checked(&self, ids: Vec<u32>) -> Result<Vec<u32>> {
        ensure!(!ids.is_empty(), "the prompt is empty: it has 0 tokens and needs at least 1");
        match ids.iter().find(|&&id| id as usize >= self.metadata.vocab_size) {
            Some(&id) => Err(self.outside(&id.into())),
            None => Ok(ids),
        }
    }

    fn outside(&self, id: &Value) -> crate::Error {
        let size = self.metadata.vocab_size;
        error!("token id {:.40} is outside the vocabulary of {size} (0 to {})", id.to_string(), size - 1)
    }

    fn encode_chat(&self, given: &[Value], options: &Options, context: usize) -> Result<Encoded> {
        let mut messages = conversation(given, options)?;
        let mut shown = take_images(&mut messages, self.images.as_ref())?;
        loop {
            let (text, start) = self.chat_text(messages.clone(), options)?;
            let ids = self.tokenize(&text, !options.allow_control_tokens, context)?;
            let Some(reader) = self.images.as_ref().filter(|_| !shown.is_empty()) else {
                return Ok(Encoded { ids: self.fitting(ids, context)?, chat: true, start, pictures: Vec::new() });
            };
            let (pad, count) = (reader.vision.pad_id, shown.len());
            let between: Vec<_> = ids.split(|&id| id == pad).collect();
            let places = between.len() - 1;
            ensure!(places == count, "the chat template left {places} places for images, and there are {count}");
            let (mut ids, mut pictures) = (between[0].to_vec(), Vec::new());
            for (image, &after) in shown.iter().zip(&between[1..]) {
                pictures.push((ids.len(), image.picture.clone()));
                ids.extend(std::iter::repeat_n(&pad, image.picture.tokens()).chain(after));
            }
            let ids = self.fitting(ids, context)?; // before any image is decoded
            if are_whole(&mut shown, &mut messages, reader)? {
                return Ok(Encoded { ids, chat: true, start, pictures });
            }
        }
    }

    fn chat_text(&self, mut messages: Vec<Value>, options: &Options) -> Result<(String, Start)> {
        let vocabulary = self.vocabulary()?;
        for content in messages.iter_mut().map(|message| &mut message["content"]) {
            *content = content.as_array().map(|parts| settled(parts)).unwrap_or_else(|| content.take());
        }
        // A deferred tool may be called, but a message is what describes it.
        let listed = options.tools.iter().filter(|tool| !is_true(&tool["defer_loading"]));
        let mut tools = if options.offers_tools() { listed.map(checked_tool).collect() } else { Value::Null };
        let mut variables = Value::Object(options.chat_template_kwargs.clone());
        if !options.allow_control_tokens {
            for message in &mut messages {
                let allowed = if message["role"] == "assistant" { &vocabulary.markers[..] } else { &[] };
                let text = message["content"].as_str().map(|text| vocabulary.escape_text(text, allowed));
                *message = vocabulary.escape(message);
                text.into_iter().for_each(|text| message["content"] = text.into());
            }
            (tools, variables) = (vocabulary.escape(&tools), vocabulary.escape(&variables));
        }
        if is_true(&tools) && !self.style()?.takes_tools {
            messages = with_described_tools(&messages, &tools.take());
        }
        if messages.iter().any(|message| message.get("tool_calls").or(message.get("tool_call_id")).is_some()) {
            let form = self.style()?.call_forms[usize::from(is_true(&tools))];
            messages = messages.into_iter().flat_map(|message| in_form(message, form)).collect();
        }
        // A constrained answer starts at once, unless thinking is asked for. Templates tell unset from false.
        if let Some(think) = options.think.or(options.constrained().then_some(false)) {
            variables["enable_thinking"] = think.into();
        }
        let mut variables: Object = serde_json::from_value(variables).expect("an object");
        let (text, begun) = if options.continue_final_message {
            variables.insert("add_generation_prompt".into(), false.into());
            let (last, tag) = (messages.last_mut().expect("not empty"), rand::random::<u128>().to_string());
            let begun = content_of(last).to_owned();
            last["content"] = format!("{begun}{tag} ").into();
            let whole = self.render(messages, tools, variables)?;
            let Some((text, rest)) = whole.split_once(&tag) else {
                bail!("this model's chat template leaves out the last message, so it cannot be continued")
            };
            // A template that trims would have trimmed this.
            (if rest.starts_with(' ') { text } else { text.trim_end() }.to_owned(), begun)
        } else {
            (self.render(messages, tools, variables)?, String::new())
        };
        let start = start_after(&text, &begun);
        Ok((text, start))
    }

    fn render(&self, messages: Vec<Value>, tools: Value, variables: Object) -> Result<String> {
        let Metadata { chat_template, tool_chat_template, special_tokens, .. } = &*self.metadata;
        let source = if tools.is_null() || tool_chat_template.is_empty() { chat_template } else { tool_chat_template };
        let mut all = special_tokens.clone();
        all.extend([("documents".into(), Value::Null), ("add_generation_prompt".into(), true.into())]);
        all.extend(variables);
        all.extend([("tools".into(), tools), ("messages".into(), messages.into())]);
        template::render(source, &all)
    }

    /// Does not tokenize much more than fits.
    fn tokenize(&self, text: &str, is_escaped: bool, context: usize) -> Result<Vec<u32>> {
        let vocabulary = self.vocabulary()?;
        let tokenize =
            |text: &str| if is_escaped { vocabulary.tokenize_escaped(text) } else { vocabulary.tokenize(text) };
        check_size(text.chars().count(), "the prompt")?;
        let (mut rest, mut least) = (text, 0);
        while rest.len() > SLICE && context < usize::MAX {
            let (slice, after) = rest.split_at(rest.floor_char_boundary(SLICE));
            (rest, least) = (after, (least + tokenize(slice)?.len()).saturating_sub(2 * TOKENS_PER_CUT));
            ensure!(
                least < context,
                ContextFull: "the prompt has over {least} tokens, which leaves no room to answer in a context of {context}"
            );
        }
        tokenize(text)
    }

    fn fitting(&self, ids: Vec<u32>, context: usize) -> Result<Vec<u32>> {
        let count = ids.len();
        ensure!(
            count < context,
            ContextFull: "the prompt has {count} tokens, which leaves no room to answer in a context of {context}"
        );
        self.checked(ids)
    }
}

pub fn check_size(characters: usize, label: &str) -> Result<()> {
    ensure!(characters <= MAX_CHARACTERS, ContextFull: "{label} has {characters} characters, and the limit is {MAX_CHARACTERS}");
    Ok(())
}

pub fn content_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn conversation(given: &[Value], options: &Options) -> Result<Vec<Value>> {
    ensure!(given.len() <= MAX_MESSAGES, ContextFull: "there are {} messages, and the limit is {MAX_MESSAGES}", given.len());
    let mut messages = checked_messages(given)?;
    if let Some(system) = &options.system {
        ensure!(messages[0]["role"] != "system", "the system message is given twice: as an option and in the messages");
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    ensure!(
        !options.continue_final_message || messages[messages.len() - 1].get("tool_calls").is_none(),
        "a message with tool calls cannot be continued; leave out continue_final_message"
    );
    ensure!(
        !options.continue_final_message || messages[messages.len() - 1]["content"].is_string(),
        "a message with images cannot be continued; leave out continue_final_message"
    );
    check_size(messages.iter().map(|message| content_of(message).chars().count()).sum(), "the prompt")?;
    Ok(messages)
}

/// Some templates open the think block themselves. `begun` is the content of a message that is continued.
fn start_after(prompt: &str, begun: &str) -> Start {
    if prompt.trim_end().ends_with(THINK_START) {
        Start::Thinking
    } else if begun.trim_start().starts_with(THINK_START) && !begun.contains(THINK_END) {
        Start::Reasoning
    } else if begun.is_empty() {
        Start::Opening
    } else {
        Start::Content
    }
}

fn refuse_chat_options(options: &Options, case: &str) -> Result<()> {
    for (name, is_given) in [
        ("system", options.system.as_ref().is_some_and(|text| !text.is_empty())),
        ("tools", !options.tools.is_empty()),
        ("think", options.think == Some(true)), // not thinking is what a prompt without a template does already
        ("continue_final_message", options.continue_final_message),
        ("chat_template_kwargs", !options.chat_template_kwargs.is_empty()),
    ] {
        ensure!(!is_given, "{name} works through the chat template, so it cannot apply to {case}");
    }
    Ok(())
}
