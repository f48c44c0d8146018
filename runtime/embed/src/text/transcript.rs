//! One reply, from token ids to events, up to any stop string.

use std::collections::HashMap;
use std::sync::Arc;

use super::calls::{CallReader, functions_of};
use super::parser::{MARKERS, Parser, start_of_partial};
use super::prompts::{Encoded, Encoder};
use super::vocabulary::Vocabulary;
use crate::options::Options;
use crate::{Event, Result};

const INCOMPLETE: char = '\u{fffd}';
const CONTEXT: usize = 4; // tokens that hold at least one whole character
const LONGEST_WINDOW: usize = 12;

/// In a chat, stop strings apply to the content, except for those that name a marker or a special token.
pub struct Transcript {
    stream: Option<TextStream>,
    spelled_stops: SpelledStopFilter,
    text_stops: StopFilter,
    parser: Parser,
    content_stops: StopFilter,
}

impl Transcript {
    pub fn new(encoder: &Encoder, encoded: &Encoded, options: &Options) -> Result<Self> {
        let before = if options.continue_final_message || !encoded.chat { &encoded.ids[..] } else { &[] };
        let reader = match options.offers_tools() {
            true => Some(CallReader { style: encoder.style()?.calls, functions: functions_of(options.functions()) }),
            false => None,
        };
        let in_content = |text: &String| encoded.chat && !MARKERS.iter().any(|marker| text.contains(marker));
        let vocabulary = encoder.vocabulary().ok();
        let hidden = vocabulary.map(|known| known.hidden(options.skip_special_tokens)).unwrap_or_default();
        let is_spelled = |text: &String| text.contains("<|") || hidden.values().any(|name| text.contains(name));
        let (stops, others): (_, Vec<_>) = options.stop.iter().cloned().partition(is_spelled);
        let (content_stops, text_stops) = others.into_iter().partition(in_content);
        Ok(Self {
            stream: vocabulary.map(|vocabulary| TextStream::new(vocabulary.clone(), hidden, before)),
            spelled_stops: SpelledStopFilter {
                filter: StopFilter { stops, ..StopFilter::default() },
                is_shown: Vec::new(),
            },
            text_stops: StopFilter { stops: text_stops, ..StopFilter::default() },
            parser: Parser::new(reader, encoded.start),
            content_stops: StopFilter { stops: content_stops, ..StopFilter::default() },
        })
    }

    pub fn is_thinking(&self) -> bool {
        self.parser.is_thinking()
    }

    pub fn is_stopped(&self) -> bool {
        self.spelled_stops.filter.is_stopped || self.text_stops.is_stopped || self.content_stops.is_stopped
    }

    /// Whether its tokens end between characters.
    pub fn is_settled(&self) -> bool {
        self.stream.as_ref().is_none_or(|stream| stream.is_settled)
    }

    /// The events that became final. None is a token with no text.
    pub fn push(&mut self, token: Option<u32>, last: bool, may_stop: bool) -> Vec<Event> {
        let Some(stream) = &mut self.stream else { return Vec::new() };
        let mut text = token.map(|token| stream.push(token)).unwrap_or_default();
        if last {
            text += &stream.give(stream.decode());
        }
        let name = token.and_then(|token| stream.hidden.get(&token)).map_or("", String::as_str);
        let text = self.spelled_stops.push(&text, name, last, may_stop);
        let last = last || self.spelled_stops.filter.is_stopped;
        let text = self.text_stops.push(&text, last, may_stop);
        let last = last || self.text_stops.is_stopped;
        let mut events = Vec::new();
        for part in self.parser.push(&text, last).into_iter().chain(last.then_some(None)) {
            let (content, other) = match part {
                Some(Event::Content(text)) => (self.content_stops.push(&text, false, may_stop), None),
                other => (self.content_stops.push("", true, may_stop), other),
            };
            events.extend((!content.is_empty()).then_some(Event::Content(content)));
            if self.content_stops.is_stopped {
                break;
            }
            events.extend(other);
        }
        events
    }
}

/// Pieces whose concatenation is what its tokens add to the decoding of those before them.
struct TextStream {
    vocabulary: Arc<Vocabulary>,
    hidden: HashMap<u32, String>,
    window: Vec<u32>, // some decoders treat a first token apart, so it never starts empty again
    given: String,    // of the window's text
    is_settled: bool,
}

impl TextStream {
    fn new(vocabulary: Arc<Vocabulary>, hidden: HashMap<u32, String>, before: &[u32]) -> Self {
        let mut window: Vec<u32> = before.iter().copied().filter(|id| !hidden.contains_key(id)).collect();
        window.drain(..window.len().saturating_sub(CONTEXT));
        Self { given: vocabulary.decode(&window), vocabulary, hidden, window, is_settled: true }
    }

    fn push(&mut self, token: u32) -> String {
        let name = self.vocabulary.name_of(token).filter(|_| !self.hidden.contains_key(&token));
        let Some(name) = name else { return String::new() };
        self.window.push(token);
        if name.len() == 6 && name.starts_with("<0x") {
            self.is_settled = false; // SentencePiece decodes a run of bytes as a whole
            return String::new();
        }
        let text = self.decode();
        self.is_settled = !text.ends_with(INCOMPLETE);
        let fresh = self.give(complete(text));
        if self.window.len() > LONGEST_WINDOW {
            self.window.drain(..self.window.len() - CONTEXT);
            self.given = complete(self.decode());
        }
        fresh
    }

    fn decode(&self) -> String {
        self.vocabulary.decode(&self.window)
    }

    /// The two differ only if the tokens before ended inside a character.
    fn give(&mut self, text: String) -> String {
        let same = text.chars().zip(self.given.chars()).take_while(|(a, b)| a == b);
        let fresh = text[same.map(|(letter, _)| letter.len_utf8()).sum()..].to_owned();
        if !fresh.is_empty() {
            self.given = text;
        }
        fresh
    }
}

fn complete(text: String) -> String {
    text.strip_suffix(INCOMPLETE).unwrap_or(&text).into()
}

/// Lets text through up to the first stop string, and holds back what may yet become one.
#[derive(Default)]
struct StopFilter {
    stops: Vec<String>,
    held: String,
    is_stopped: bool,
}

impl StopFilter {
    /// A stop string counts if it ends in text that `may_stop`, wherever it began.
    fn push(&mut self, fresh: &str, last: bool, may_stop: bool) -> String {
        if self.is_stopped {
            return String::new();
        }
        let mut text = self.held.clone() + fresh;
        let find = |stop: &String| {
            let from = text.ceil_char_boundary((self.held.len() + 1).saturating_sub(stop.len()));
            text[from..].find(stop).map(|found| from + found)
        };
        let found = self.stops.iter().filter_map(find).min().filter(|_| may_stop);
        self.is_stopped = found.is_some();
        self.held =
            text.split_off(found.unwrap_or(if last { text.len() } else { start_of_partial(&text, &self.stops) }));
        text
    }
}

/// For stop strings that name special tokens. It sees those by their names, and lets only the other text through.
struct SpelledStopFilter {
    filter: StopFilter,
    is_shown: Vec<bool>, // for each character that it holds
}

impl SpelledStopFilter {
    fn push(&mut self, fresh: &str, hidden_name: &str, last: bool, may_stop: bool) -> String {
        self.is_shown.extend(fresh.chars().map(|_| true).chain(hidden_name.chars().map(|_| false)));
        let passed = self.filter.push(&[fresh, hidden_name].concat(), last, may_stop);
        let flags = self.is_shown.drain(..passed.chars().count());
        passed.chars().zip(flags).filter_map(|(letter, is_shown)| is_shown.then_some(letter)).collect()
    }
}
