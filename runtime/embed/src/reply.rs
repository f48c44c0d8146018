//! A request, and the events of its answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::backend::Image;
use crate::engine::{AFTER_QUESTION, AFTER_RESULT, AFTER_SHARED, AFTER_SYSTEM, Job, Seat};
use crate::generation::Generation;
use crate::model::Loaded;
use crate::options::{Fields, Options};
use crate::text::prompts::Encoded;
use crate::text::shortening::make_room_to_answer;
use crate::{Result, ToolCall};

const ANSWER_OPENING: usize = 6; // tokens, such as an empty think block, that a template drops from past turns
const SHORTEST_SYSTEM: usize = 64; // in tokens; a shorter one is not worth a snapshot

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Reasoning(String),
    Content(String),
    ToolCall(ToolCall),
    Progress(Progress),
    #[serde(untagged)]
    Finish(Finish),
}

/// Through the prompt, in tokens.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Progress {
    pub read: usize,
    pub total: usize,
}

/// The last event.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finish {
    /// stop, length or cancelled
    pub finish_reason: &'static str,
    /// With the stop id, if one ended them.
    pub token_ids: Vec<u32>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The oldest after any system prompt, which `drop_turns` left out.
    #[serde(skip_serializing_if = "is_zero")]
    pub dropped_messages: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<f32>,
    /// For each token, the likeliest ids and their logprobs, best first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top_logprobs: Vec<Map<String, Value>>,
}

/// Ends a [`Reply`] from any thread, within one step of the model.
#[derive(Clone, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}

/// An iterator of events, which runs the model as it is read. It ends after [`Event::Finish`] or an error.
pub struct Reply {
    model: Arc<Loaded>,
    seat: Option<Arc<Mutex<Seat<Generation>>>>, // until it has ended
    canceller: Canceller,
    events: VecDeque<Event>,
    given_tokens: usize,
}

impl Reply {
    pub(crate) fn new(model: Arc<Loaded>, request: Value) -> Result<Self> {
        let mut fields = Fields::of(request, "the request")?;
        let (mut prompt, encoder, context) = (fields.prompt()?, &model.encoder, model.engine.context);
        let options = Options::read(fields, &model.metadata.sampling)?;
        let messages = prompt.as_array_mut().filter(|_| options.drop_turns);
        let dropped = messages.map_or(0, |messages| make_room_to_answer(encoder, messages, &options, context));
        let encoded = encoder.encode(&prompt, &options, context)?;
        let job = job_of(&model, &prompt, &options, &encoded)?;
        let seat = Seat::new(job, Generation::new(model.clone(), options, &encoded, dropped)?);
        let canceller = Canceller(seat.lock().is_cancelled.clone());
        Ok(Self { model, seat: Some(seat), canceller, events: VecDeque::new(), given_tokens: 0 })
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// What other replies' steps have made beyond the events so far is not part of a cancelled one.
    fn advance(&mut self, seat: Arc<Mutex<Seat<Generation>>>) -> Result<()> {
        self.model.engine.wait(seat.clone())?;
        let Generation { unread, finish, .. } = &mut seat.lock().reader;
        let (count, events) = unread.pop_front().filter(|_| !self.canceller.0.load(Relaxed)).unwrap_or_else(|| {
            let mut last = Finish { finish_reason: "cancelled", ..finish.clone() };
            last.token_ids.truncate(self.given_tokens);
            last.logprobs.truncate(self.given_tokens);
            last.top_logprobs.truncate(self.given_tokens);
            (0, vec![Event::Finish(last)])
        });
        self.seat = (!matches!(events.last(), Some(Event::Finish(_)))).then(|| seat.clone());
        (self.given_tokens, self.events) = (count, events.into());
        Ok(())
    }
}

impl Iterator for Reply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.events.is_empty() {
            if let Err(error) = self.seat.take().map(|seat| self.advance(seat))? {
                return Some(Err(error));
            }
        }
        self.events.pop_front().map(Ok)
    }
}

fn job_of(model: &Loaded, prompt: &Value, options: &Options, encoded: &Encoded) -> Result<Job> {
    let find = |name: &String| {
        let names = Value::from_iter(model.adapters.keys().cloned());
        model
            .adapters
            .get(name)
            .copied()
            .ok_or_else(|| error!("there is no adapter '{name:.60}'; this model has {names}"))
    };
    let (ids, adapter) = (&encoded.ids, options.adapter.as_ref().map(find).transpose()?);
    let keys = ids.iter().map(|&id| id.into()).collect();
    let mut job = Job { keys, first_row: ids.len() - 1, adapter, speculate: options.speculate, ..Job::default() };
    for (start, picture) in encoded.pictures.iter().cloned() {
        let image = Image { start, picture, rows: Default::default() };
        // Their pads are all one id, so the cache knows each image by its digest.
        for (key, part) in job.keys[image.tokens()].iter_mut().zip(image.picture.digest.as_chunks().0.iter().cycle()) {
            *key |= u64::from(u32::from_le_bytes(*part) | 1) << 32;
        }
        job.marks[AFTER_SHARED] = image.tokens().end;
        job.images.push(Arc::new(image));
    }
    let has_system = prompt[0]["role"] == "system" || options.system.is_some() || options.offers_tools();
    let first_end = ids.iter().position(|id| has_system && model.encoder.turn_end_ids().contains(id));
    job.marks[AFTER_SYSTEM] = first_end.filter(|&end| end >= SHORTEST_SYSTEM).map_or(0, |end| end + 1);
    let is_result = prompt.as_array().and_then(|messages| messages.last()).is_some_and(|last| last["role"] == "tool");
    job.marks[if is_result { AFTER_RESULT } else { AFTER_QUESTION }] = ids.len().saturating_sub(ANSWER_OPENING);
    Ok(job)
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
