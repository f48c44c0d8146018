//! One generation: its tokens are chosen here, and `text` makes events of them.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use serde_json::json;

use crate::backend::Row;
use crate::engine::Reader;
use crate::engine::constraint::Constraint;
use crate::engine::sampling::{Sampler, likeliest, log_softmax};
use crate::model::Loaded;
use crate::options::Options;
use crate::text::parser::{Start, THINK_END};
use crate::text::prompts::Encoded;
use crate::text::transcript::Transcript;
use crate::{Event, Finish, Progress, Result};

const LONGEST_CHARACTER: usize = 4; // in tokens

pub struct Generation {
    model: Arc<Loaded>,
    options: Options,
    most_tokens: usize,
    sampler: Sampler,
    constraint: Option<Constraint>,
    stop_ids: HashSet<u32>,
    transcript: Transcript,
    thinking_tokens: usize,
    forced: VecDeque<u32>,
    pub unread: VecDeque<(usize, Vec<Event>)>, // each with how many tokens there were by then
    pub finish: Finish,
}

impl Generation {
    pub fn new(model: Arc<Loaded>, options: Options, encoded: &Encoded, dropped_messages: usize) -> Result<Self> {
        let (metadata, encoder, prompt_tokens) = (&model.metadata, &model.encoder, encoded.ids.len());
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
        let mut generation = Self {
            constraint: constrained.then(|| model.grammars.compile(encoder, &options, thinking)).transpose()?,
            transcript: Transcript::new(encoder, encoded, &options)?,
            sampler: Sampler::new(&options, &encoded.ids),
            most_tokens: options.max_new_tokens.min(model.engine.context - prompt_tokens),
            finish: Finish { prompt_tokens, dropped_messages, ..Finish::default() },
            thinking_tokens: 0,
            forced: VecDeque::new(),
            unread: VecDeque::new(),
            model,
            options,
            stop_ids,
        };
        generation.end_spent_thought()?;
        Ok(generation)
    }

    fn may_stop(&self) -> bool {
        self.finish.token_ids.len() >= self.options.min_tokens
    }

    fn choose(&mut self, row: &mut Row) -> Result<u32> {
        let size = self.model.metadata.sampled();
        let Some(count) = self.options.logprobs else { return self.sample(row, size) };
        let logprobs = log_softmax(&row.logits[..size]); // before sampling overwrites them
        let token = self.sample(row, size)?;
        self.finish.logprobs.push(logprobs[token as usize]);
        let best = likeliest(&logprobs, count).into_iter().take(count);
        self.finish.top_logprobs.push(best.map(|(id, logprob)| (id.to_string(), json!(logprob))).collect());
        Ok(token)
    }

    fn sample(&mut self, row: &mut Row, size: usize) -> Result<u32> {
        if let Some(&token) = self.forced.front() {
            return Ok(token);
        }
        if self.may_stop()
            && self.constraint.is_none()
            && let Some(token) = row.shortlist.and_then(|list| self.sampler.sample_shortlist(list, size))
        {
            return Ok(token);
        }
        let logits = &mut row.logits[..size];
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
        self.finish.token_ids.push(token);
        self.thinking_tokens += usize::from(self.transcript.is_thinking());
        let is_stop_id = self.stop_ids.contains(&token);
        let last = complete || is_stop_id || self.finish.token_ids.len() >= self.most_tokens;
        let mut events = self.transcript.push((!is_stop_id).then_some(token), last, may_stop);
        let is_stopped = complete || is_stop_id || self.transcript.is_stopped();
        if is_stopped || last {
            self.finish.finish_reason = if is_stopped { "stop" } else { "length" };
            events.push(Event::Finish(self.finish.clone()));
        }
        self.unread.push_back((self.finish.token_ids.len(), events));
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
}

impl Reader for Generation {
    fn take(&mut self, mut row: Row) -> Result<Option<u32>> {
        let token = self.choose(&mut row)?;
        self.follow(token).map(|()| self.finish.finish_reason.is_empty().then_some(token))
    }

    fn note_progress(&mut self, cached: usize, read: usize) {
        if self.finish.token_ids.is_empty() {
            self.finish.cached_tokens = cached;
            let event = Event::Progress(Progress { read, total: self.finish.prompt_tokens });
            self.unread.extend(self.options.progress.then(|| (0, vec![event])));
        }
    }

    fn unread(&self) -> usize {
        self.unread.len()
    }
}
