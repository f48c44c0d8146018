//! One generation: its tokens are chosen here, and `text` makes events of them.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::backend::Output;
use crate::engine::constraint::Constraint;
use crate::engine::sampling::{Sampler, likeliest, log_softmax};
use crate::engine::{Job, Mark, Seat};
use crate::error::catching;
use crate::model::Loaded;
use crate::options::{Fields, Options};
use crate::text::parser::{Start, THINK_END};
use crate::text::transcript::Transcript;
use crate::{Result, ToolCall};

const ANSWER_OPENING: usize = 6; // tokens, such as an empty think block, that a template drops from past turns
const LONGEST_CHARACTER: usize = 4; // in tokens

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Reasoning(String),
    Content(String),
    ToolCall(ToolCall),
    #[serde(untagged)]
    Finish(Finish),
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
    options: Options,
    tokens: Vec<u32>, // the prompt's too
    max_length: usize,
    mark: Mark,
    seat: Option<Arc<Seat>>, // until it has ended
    canceller: Canceller,
    sampler: Sampler,
    constraint: Option<Constraint>,
    stop_ids: HashSet<u32>,
    transcript: Transcript,
    thinking_tokens: usize,
    forced: VecDeque<u32>,
    events: VecDeque<Event>,
    finish: Finish,
}

impl Reply {
    pub(crate) fn new(model: Arc<Loaded>, request: Value) -> Result<Self> {
        let (metadata, encoder) = (&model.metadata, &model.encoder);
        let mut fields = Fields::of(request, "the request")?;
        let prompt = fields.prompt()?;
        let options = Options::read(fields, &metadata.sampling)?;
        let encoded = encoder.encode(&prompt, &options, model.engine.context)?;
        ensure!(
            encoded.start != Start::Thinking || options.think != Some(false),
            "this model's chat template always thinks, so thinking cannot be turned off"
        );
        options.check_ids(metadata.sampled())?;
        let mut stop_ids: HashSet<u32> = options.stop_token_ids.iter().copied().collect();
        if !options.stop.is_empty() || options.thinking_budget.is_some() {
            // By its id, a special token can also be held back until min_tokens.
            let vocabulary = encoder.vocabulary()?;
            stop_ids.extend(options.stop.iter().filter_map(|text| vocabulary.special_id(text)));
        }
        if !options.ignore_eos {
            stop_ids.extend(&metadata.stop_ids);
            stop_ids.extend(if encoded.chat { encoder.turn_end_ids() } else { &[] });
        }
        let constrained = options.constrained() || (options.offers_tools() && !encoder.style()?.takes_tools);
        let thinking = matches!(encoded.start, Start::Thinking | Start::Reasoning);
        let last_role = prompt.as_array().and_then(|messages| messages.last()).map(|last| &last["role"]);
        let mut reply = Self {
            constraint: constrained.then(|| model.grammars.compile(encoder, &options, thinking)).transpose()?,
            transcript: Transcript::new(encoder, &encoded, &options)?,
            sampler: Sampler::new(&options, &encoded.ids),
            max_length: encoded.ids.len().saturating_add(options.max_new_tokens).min(model.engine.context),
            mark: Mark {
                length: encoded.ids.len().saturating_sub(ANSWER_OPENING),
                in_tool_loop: last_role == Some(&json!("tool")),
            },
            finish: Finish { prompt_tokens: encoded.ids.len(), ..Finish::default() },
            tokens: encoded.ids,
            seat: Some(Arc::default()),
            canceller: Canceller::default(),
            thinking_tokens: 0,
            forced: VecDeque::new(),
            events: VecDeque::new(),
            model,
            options,
            stop_ids,
        };
        reply.end_spent_thought()?;
        Ok(reply)
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    fn advance(&mut self, seat: &Arc<Seat>) -> Result<()> {
        let mut last = None;
        let job = Job { tokens: &self.tokens, first_row: self.tokens.len() - 1, mark: self.mark, seat };
        let cached = self.model.engine.run(&job, &self.canceller.0, |output| last = Some(output))?;
        if self.finish.token_ids.is_empty() {
            self.finish.cached_tokens = cached;
        }
        match last {
            Some(mut output) => self.choose(&mut output).and_then(|token| self.follow(token)),
            None => {
                self.end("cancelled");
                Ok(())
            }
        }
    }

    fn may_stop(&self) -> bool {
        self.finish.token_ids.len() >= self.options.min_tokens
    }

    fn choose(&mut self, output: &mut Output) -> Result<u32> {
        let size = self.model.metadata.sampled();
        let Some(count) = self.options.logprobs else { return self.sample(output, size) };
        let logprobs = log_softmax(&output.logits()[..size]); // before sampling overwrites them
        let token = self.sample(output, size)?;
        self.finish.logprobs.push(logprobs[token as usize]);
        let best = likeliest(&logprobs, count).into_iter().take(count);
        self.finish.top_logprobs.push(best.map(|(id, logprob)| (id.to_string(), json!(logprob))).collect());
        Ok(token)
    }

    fn sample(&mut self, output: &mut Output, size: usize) -> Result<u32> {
        if let Some(&token) = self.forced.front() {
            return Ok(token);
        }
        if self.may_stop()
            && self.constraint.is_none()
            && let Some(token) = output.shortlist.as_ref().and_then(|list| self.sampler.sample_shortlist(list, size))
        {
            return Ok(token);
        }
        let logits = &mut output.logits()[..size];
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(logits)?;
        }
        let is_other = |(id, logit): (u32, &f32)| logit.is_finite() && !self.stop_ids.contains(&id);
        if !self.may_stop() && (0..).zip(&*logits).any(is_other) {
            for &id in self.stop_ids.iter().filter(|&&id| (id as usize) < size) {
                logits[id as usize] = f32::NEG_INFINITY;
            }
        }
        Ok(self.sampler.sample(logits))
    }

    fn follow(&mut self, token: u32) -> Result<()> {
        let may_stop = self.may_stop();
        let complete = self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.accept(token))?;
        if self.forced.pop_front().is_none() {
            self.sampler.count(token);
        }
        self.tokens.push(token);
        self.finish.token_ids.push(token);
        self.thinking_tokens += usize::from(self.transcript.is_thinking());
        let is_stop_id = self.stop_ids.contains(&token);
        let last = complete || is_stop_id || self.tokens.len() >= self.max_length;
        self.events.extend(self.transcript.push((!is_stop_id).then_some(token), last, may_stop));
        if complete || is_stop_id || self.transcript.is_stopped() {
            self.end("stop");
        } else if last {
            self.end("length");
        }
        self.end_spent_thought()
    }

    fn end_spent_thought(&mut self) -> Result<()> {
        let Some(budget) = self.options.thinking_budget else { return Ok(()) };
        if self.forced.is_empty() && self.transcript.is_thinking() && self.thinking_tokens >= budget {
            // A character that is begun may end first. Only a constraint makes sure that it ever does.
            let overdue = self.constraint.is_none() && self.thinking_tokens - budget >= LONGEST_CHARACTER;
            if self.transcript.is_settled() || overdue {
                self.forced = self.model.encoder.vocabulary()?.tokenize(&format!("\n{THINK_END}\n\n"))?.into();
            }
        }
        Ok(())
    }

    fn end(&mut self, finish_reason: &'static str) {
        self.seat = None;
        self.events.push_back(Event::Finish(Finish { finish_reason, ..std::mem::take(&mut self.finish) }));
    }
}

impl Iterator for Reply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.events.is_empty() {
            let seat = self.seat.clone()?;
            if let Err(error) = catching(|| self.advance(&seat)) {
                self.seat = None;
                self.events.clear();
                return Some(Err(error));
            }
        }
        self.events.pop_front().map(Ok)
    }
}
