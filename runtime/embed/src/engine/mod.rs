//! Steps all open work together. It has no thread: whichever caller is waiting steps the whole batch.

mod cache;
pub mod constraint;
mod lookup;
pub mod sampling;
mod scheduler;
mod trial;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{FairMutex, Mutex};

use crate::backend::{Backend, Image, Row, Tower};
use crate::{Error, Result};
use scheduler::Scheduler;

const PATIENCE: Duration = Duration::from_millis(20); // before a caller that waits its turn looks at its seat again

/// Where a later prompt may part from this one, from the least likely place to the most. 0 is for none.
pub type Marks = [usize; 4];
pub const AFTER_SYSTEM: usize = 0;
pub const AFTER_SHARED: usize = 1; // after its images, or what another prompt had too
pub const AFTER_RESULT: usize = 2; // a template may rewrite a whole loop of calls at the next question
pub const AFTER_QUESTION: usize = 3;

/// What a sequence asks of the model.
#[derive(Default)]
pub struct Job {
    pub keys: Vec<u64>,   // each a token, with a part of its digest above it if it is an image's
    pub first_row: usize, // output is wanted from this position on
    pub marks: Marks,
    pub adapter: Option<usize>,
    pub images: Vec<Arc<Image>>,
    pub speculate: bool,
}

/// Takes a job's output, on any caller's thread.
pub trait Reader: Send {
    /// Gives the token to go on with, if there is one.
    fn take(&mut self, row: Row) -> Result<Option<u32>>;

    /// After a step, and before its rows: how many tokens the cache had, and how many it has now.
    fn note_progress(&mut self, _cached: usize, _read: usize) {}

    /// How many results its owner has yet to fetch.
    fn unread(&self) -> usize {
        0
    }
}

/// A job's place in the engine. Dropping it ends the job.
pub struct Seat<T: ?Sized> {
    job: Option<Job>, // until it is first waited for
    is_awaited: bool,
    outcome: Option<Result<()>>,
    pub is_cancelled: Arc<AtomicBool>,
    pub reader: T,
}

impl<T> Seat<T> {
    pub fn new(job: Job, reader: T) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            job: Some(job),
            is_awaited: false,
            outcome: None,
            is_cancelled: Arc::default(),
            reader,
        }))
    }
}

pub struct Engine {
    pub context: usize,
    is_closed: AtomicBool,
    scheduler: FairMutex<Option<Scheduler>>,
    tower: Mutex<Option<Tower>>,
}

impl Engine {
    pub fn new(mut backend: Backend) -> Self {
        let (context, tower) = (backend.room.context, Mutex::new(backend.tower.take()));
        Self { context, tower, is_closed: false.into(), scheduler: FairMutex::new(Some(Scheduler::new(backend))) }
    }

    /// Until the reader has something unread, or the job has ended or is cancelled.
    pub fn wait(&self, seat: Arc<Mutex<Seat<dyn Reader>>>) -> Result<()> {
        let outcome = || match &*seat.lock() {
            seat if seat.is_cancelled.load(Relaxed) => Some(Ok(())),
            _ if self.is_closed.load(Relaxed) => Some(Err(closed())),
            seat if seat.reader.unread() > 0 => Some(Ok(())),
            seat => seat.outcome.clone(),
        };
        seat.lock().is_awaited = true;
        let outcome = loop {
            if let Some(outcome) = outcome() {
                break outcome;
            }
            let Some(mut turn) = self.scheduler.try_lock_for(PATIENCE) else { continue };
            // Another caller's step may have done it meanwhile.
            let unseen = turn.as_mut().filter(|_| outcome().is_none()).and_then(|scheduler| scheduler.step(&seat));
            drop(turn);
            if let Some(image) = unseen
                && let Some(mut tower) = self.tower.try_lock_for(PATIENCE)
            {
                image.rows.get_or_init(|| tower.as_mut().ok_or_else(closed)?.look(&image.picture));
            }
        };
        seat.lock().is_awaited = false;
        outcome
    }

    /// Returns once nothing is running.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.scheduler.lock().take();
        self.tower.lock().take();
    }
}

fn closed() -> Error {
    error!(Cancelled: "this model is closed; load it again")
}

pub fn common_prefix<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}
