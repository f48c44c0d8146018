//! Runs one span at a time, for callers that take turns.

pub mod constraint;
pub mod sampling;
pub(crate) mod slots;
mod trial;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::FairMutex;

use crate::Result;
use crate::backend::{Backend, Output, Runner};
use crate::file::metadata::Metadata;
use crate::file::weights::Weights;
use slots::Slots;

const PREFILL_CHUNK: usize = 256;

/// Stands for one sequence. Its cache is taken for another only as a last resort, and never while it is in `run`.
#[derive(Default)]
pub struct Seat {
    is_running: AtomicBool,
}

/// Where the conversation's next prompt is likely to part from this one.
#[derive(Clone, Copy)]
pub struct Mark {
    pub length: usize,
    pub in_tool_loop: bool, // a template may rewrite the whole loop at the next question
}

pub struct Job<'a> {
    pub tokens: &'a [u32],
    pub first_row: usize, // output is wanted from this position on
    pub mark: Mark,
    pub seat: &'a Arc<Seat>,
}

pub struct Engine {
    pub context: usize,
    width: usize,
    open: FairMutex<Option<Open>>,
}

struct Open {
    runner: Box<dyn Runner>,
    slots: Slots,
    weights: Weights,
}

impl Engine {
    pub fn new(backend: Backend, weights: Weights, metadata: &Metadata) -> Self {
        let slots = Slots::new(backend.room, !metadata.recurrent_layers.is_empty());
        let open = FairMutex::new(Some(Open { runner: backend.runner, slots, weights }));
        Self { context: backend.room.context, width: metadata.output_size(), open }
    }

    /// Feeds what the cache lacks of the tokens, unless it is cancelled. Returns how many the cache had.
    pub fn run(&self, job: &Job, cancelled: &AtomicBool, mut take: impl FnMut(Output)) -> Result<usize> {
        let _running = Running::new(job.seat);
        let mut claim = None;
        while !cancelled.load(Relaxed) {
            let mut turn = self.open.lock();
            let open = turn.as_mut().ok_or_else(|| error!("this model is closed; load it again"))?;
            claim = claim.or_else(|| open.slots.claim(job, &mut *open.runner));
            let Some((slot, _)) = claim else {
                drop(turn);
                std::thread::sleep(Duration::from_millis(1)); // until another job ends
                continue;
            };
            if self.step(open, slot, job, &mut take).inspect_err(|_| open.slots.clear(slot))? {
                break;
            }
        }
        Ok(claim.map_or(0, |(_, cached)| cached))
    }

    /// Whether that was the job's last.
    fn step(&self, open: &mut Open, slot: usize, job: &Job, take: &mut impl FnMut(Output)) -> Result<bool> {
        open.weights.check_unchanged()?;
        let span = open.slots.next_span(slot, job, PREFILL_CHUNK);
        let mut output = open.runner.forward(&span)?;
        let (end, rows, written) = (span.start + span.tokens.len(), span.rows, span.states[1]);
        open.slots.commit(slot, job, end, written);
        if rows > 0 {
            ensure!(output.logits().len() == rows * self.width, "the file is damaged: its graph and metadata disagree");
            ensure!(
                output.is_finite(),
                "the model gave non-finite logits (NaN or infinity): its weights are damaged, \
                 or it overflows fp16 and needs a cache_type of fp32"
            );
            take(output);
        }
        Ok(end == job.tokens.len())
    }

    /// Returns once no step is running.
    pub fn close(&self) {
        self.open.lock().take();
    }
}

struct Running<'a>(&'a Seat);

impl<'a> Running<'a> {
    fn new(seat: &'a Seat) -> Self {
        seat.is_running.store(true, Relaxed);
        Self(seat)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.is_running.store(false, Relaxed);
    }
}

pub fn common_prefix(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}
