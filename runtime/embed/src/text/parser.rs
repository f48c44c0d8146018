//! Split what a model wrote into reasoning, content and tool calls, as it streams.

use super::calls::{CallReader, ToolCall};
use crate::Event;

pub const THINK_START: &str = "<think>";
pub const THINK_END: &str = "</think>";
pub const CALL_START: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const MARKERS: [&str; 4] = [THINK_START, THINK_END, CALL_START, CALL_END];
const ENDS_TRIED: usize = 8; // the closing marker may also stand inside an argument

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Opening,
    Thinking, // just after THINK_START
    Reasoning,
    Content,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Opening,
    Reasoning,
    CallsWhileThinking,
    Answer,
    Content,
    Call,
}

/// What it finds does not depend on how the text is cut into pieces. With no reader, calls are content.
pub struct Parser {
    reader: Option<CallReader>,
    state: State,
    after_marker: bool,
    buffer: String,
    ended: bool,
    parts: Vec<Option<Event>>, // None is a marker, or the space around one
}

impl Parser {
    pub fn new(reader: Option<CallReader>, start: Start) -> Self {
        let state = match start {
            Start::Opening => State::Opening,
            Start::Thinking | Start::Reasoning => State::Reasoning,
            Start::Content => State::Content,
        };
        Self {
            reader,
            state,
            after_marker: start == Start::Thinking,
            buffer: String::new(),
            ended: false,
            parts: vec![],
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.state == State::Reasoning
    }

    pub fn push(&mut self, text: &str, last: bool) -> Vec<Option<Event>> {
        self.buffer += text;
        self.ended = last;
        while let Some(next) = self.read() {
            self.state = next;
        }
        std::mem::take(&mut self.parts)
    }

    /// The next state, or None if it needs more text.
    fn read(&mut self) -> Option<State> {
        let call_marker = self.reader.as_ref().filter(|reader| reader.style.is_tagged()).map(|_| CALL_START);
        match self.state {
            State::Opening if self.buffer.trim_start().starts_with(THINK_START) => {
                self.pass(THINK_START, State::Reasoning)
            }
            State::Opening => {
                (self.ended || !THINK_START.starts_with(self.buffer.trim_start())).then_some(State::Answer)
            }
            State::Reasoning => match self.take_until(Event::Reasoning, [Some(THINK_END), call_marker])? {
                THINK_END => self.pass(THINK_END, State::Answer),
                _ => Some(State::CallsWhileThinking),
            },
            State::CallsWhileThinking => self.calls_while_thinking(),
            State::Answer => {
                if let Some(reader) = self.reader.as_ref().filter(|reader| !reader.style.is_tagged()) {
                    if !self.ended && reader.may_be_call(&self.buffer) {
                        return None;
                    }
                    if let calls @ [_, ..] = &reader.read(&self.buffer)[..] {
                        self.give_calls(self.buffer.len(), calls);
                    }
                }
                Some(State::Content)
            }
            State::Content => self.take_until(Event::Content, [call_marker, None]).map(|_| State::Call),
            State::Call => {
                let (length, calls) = self.next_call(&self.buffer)?;
                self.after_marker = !calls.is_empty();
                match calls.is_empty() {
                    true => self.give(length, |text| Some(Event::Content(text))), // what is not a call stays visible
                    false => self.give_calls(length, &calls),
                }
                Some(State::Content)
            }
        }
    }

    /// They are real if the reply ends with them, and otherwise just thought about.
    fn calls_while_thinking(&mut self) -> Option<State> {
        let (mut rest, mut calls) = (&self.buffer[..], Vec::new());
        let mut undecided = !rest.contains(THINK_END);
        while undecided && rest.trim_start().starts_with(CALL_START) {
            let (length, found) = self.next_call(rest)?;
            (rest, undecided) = (&rest[length..], !found.is_empty());
            calls.extend(found);
        }
        if undecided && !self.ended && CALL_START.starts_with(rest.trim_start()) {
            return None;
        }
        if undecided && rest.trim().is_empty() {
            self.give_calls(self.buffer.len(), &calls);
            return Some(State::Content);
        }
        self.give(self.buffer.find(CALL_START)? + CALL_START.len(), |text| Some(Event::Reasoning(text)));
        Some(State::Reasoning)
    }

    /// How much of the text is a call, or else reaches past its false marker. None until that is known.
    fn next_call(&self, text: &str) -> Option<(usize, Vec<ToolCall>)> {
        let (reader, start) = (self.reader.as_ref()?, text.find(CALL_START)? + CALL_START.len());
        let body = &text[start..];
        let mut ends = body.match_indices(CALL_END).map(|(end, _)| end);
        for _ in 0..if reader.may_be_call(body) { ENDS_TRIED } else { 0 } {
            let end = ends.next();
            if end.is_none() && !self.ended {
                return None;
            }
            // A stop may have taken the closing marker.
            let calls = reader.read(&body[..end.unwrap_or(body.len())]);
            if !calls.is_empty() {
                return Some((end.map_or(text.len(), |end| start + end + CALL_END.len()), calls));
            }
        }
        Some((start, Vec::new()))
    }

    /// Give what surely precedes the first marker and the space before it. Returns that marker, if it is here.
    fn take_until(&mut self, event: fn(String) -> Event, markers: [Option<&'static str>; 2]) -> Option<&'static str> {
        if self.after_marker {
            self.give(self.buffer.len() - self.buffer.trim_start().len(), |_| None);
            self.after_marker = self.buffer.is_empty();
        }
        let (text, markers) = (&self.buffer, Vec::from_iter(markers.into_iter().flatten()));
        let first = markers.iter().filter_map(|&marker| Some((text.find(marker)?, marker))).min();
        let length = match first {
            Some((start, _)) => text[..start].trim_end().len(),
            None if markers.is_empty() || self.ended => text.len(),
            None => text[..start_of_partial(text, &markers)].trim_end().len(),
        };
        self.give(length, |text| Some(event(text)));
        first.map(|(_, marker)| marker)
    }

    fn pass(&mut self, marker: &str, next: State) -> Option<State> {
        self.give(self.buffer.find(marker)? + marker.len(), |_| None);
        self.after_marker = true;
        Some(next)
    }

    fn give(&mut self, length: usize, part: impl Fn(String) -> Option<Event>) {
        if length > 0 {
            self.parts.push(part(self.buffer.drain(..length).collect()));
        }
    }

    fn give_calls(&mut self, length: usize, calls: &[ToolCall]) {
        self.buffer.drain(..length);
        self.parts.extend(calls.iter().map(|call| Some(Event::ToolCall(call.clone()))));
    }
}

/// Where the longest ending of the text that could begin a marker starts; its length if there is none.
pub fn start_of_partial(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|marker| marker.as_ref().len()).max().unwrap_or(0);
    let begins_one = |ending: &str| markers.iter().any(|marker| marker.as_ref().starts_with(ending));
    let mut starts = text.len().saturating_sub(longest)..text.len();
    starts.find(|&start| text.get(start..).is_some_and(begins_one)).unwrap_or(text.len())
}
