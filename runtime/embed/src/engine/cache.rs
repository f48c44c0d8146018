//! What is cached of each sequence. Pages and recurrent states are shared, and are free once nothing holds them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{AFTER_QUESTION, AFTER_RESULT, Job, common_prefix};
use crate::Result;
use crate::backend::{Room, Runner};

/// The number of a page or of a state. Its pool holds it too.
type Lease = Arc<usize>;

struct Pool {
    used: Vec<Lease>,
    untouched: Range<usize>,
}

impl Pool {
    fn take(&mut self) -> Option<Lease> {
        self.used.iter().find(|lease| Arc::strong_count(lease) == 1).cloned().or_else(|| {
            self.used.push(Arc::new(self.untouched.next()?));
            self.used.last().cloned()
        })
    }
}

/// A recurrent state cannot be cut back, so a step reads one and writes another, and the first can be kept.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub length: usize,
    state: Option<Lease>,
}

#[derive(Clone, Default)]
pub struct Entry {
    pub keys: Vec<u64>,
    pub snapshots: [Snapshot; 4], // at its marks
    adapter: Option<usize>,
    pages: Vec<Lease>,
    states: [Option<Lease>; 2], // to read, and to write
    lasting: usize,             // the tokens that its next turn is sure to repeat
}

impl Entry {
    pub fn pages(&self) -> Vec<i32> {
        self.pages.iter().map(|page| **page as i32).collect()
    }

    /// State 0 is blank.
    pub fn states(&self) -> [usize; 2] {
        self.states.each_ref().map(|state| state.as_deref().copied().unwrap_or(0))
    }

    pub fn commit(&mut self, job: &Job, length: usize) {
        self.keys.extend(&job.keys[self.keys.len()..length]);
        self.states = [self.states[1].take(), None];
        for (snapshot, _) in self.snapshots.iter_mut().zip(job.marks).filter(|(_, mark)| *mark == length) {
            *snapshot = Snapshot { length, state: self.states[0].clone() };
        }
    }

    /// The latest state that has taken in no more than this many tokens.
    fn snapshot_within(&self, length: usize) -> Snapshot {
        let own = Snapshot { length: self.keys.len(), state: self.states[0].clone() };
        let all = self.snapshots.iter().cloned().chain([own]);
        all.filter(|each| each.length <= length).max_by_key(|each| each.length).unwrap_or_default()
    }
}

pub struct Cache {
    room: Room,
    idle: VecDeque<Entry>, // of the latest conversations, the oldest first
    pages: Pool,
    states: Pool,
}

impl Cache {
    pub fn new(room: Room) -> Self {
        let [pages, states] = [0..room.pages, 1..1 + room.states].map(|untouched| Pool { used: Vec::new(), untouched });
        Self { room, idle: VecDeque::new(), pages, states }
    }

    /// Where the job could go on from this entry, and how many tokens the two have in common.
    pub fn resumption(&self, entry: &Entry, job: &Job, runner: &dyn Runner) -> (Snapshot, usize) {
        let shared =
            if entry.adapter == job.adapter { common_prefix(&entry.keys, &job.keys[..job.first_row]) } else { 0 };
        let length = runner.resumable(shared, job.keys.len());
        (if self.room.states > 0 { entry.snapshot_within(length) } else { Snapshot { length, state: None } }, shared)
    }

    /// Those that a job may start from.
    pub fn sources<'a>(&'a self, open: &'a [&Entry]) -> impl Iterator<Item = &'a Entry> {
        self.idle.iter().chain(open.iter().copied().filter(|_| self.room.is_paged))
    }

    /// An entry with the longest start of the job that any has. It replaces the conversation that the job goes on with.
    pub fn open(&mut self, job: &Job, open: &[&Entry], runner: &dyn Runner) -> Entry {
        let candidates = self.sources(open).enumerate().filter_map(|(index, entry)| {
            let (kept, shared) = self.resumption(entry, job, runner);
            let is_worth_taking = !self.room.is_paged && 2 * kept.length >= entry.keys.len();
            let replaces = index < self.idle.len() && (shared >= entry.lasting || is_worth_taking);
            (replaces || self.room.is_paged).then_some((kept, replaces.then_some(index), entry))
        });
        let best = candidates.max_by_key(|(kept, replaced, _)| (kept.length, *replaced));
        let (kept, replaced, mut entry) = best.map(|(a, b, entry)| (a, b, entry.clone())).unwrap_or_default();
        replaced.and_then(|index| self.idle.remove(index));
        entry.keys.truncate(kept.length);
        entry.pages.truncate(kept.length.div_ceil(self.room.page_tokens));
        let snapshots = entry.snapshots.map(|each| if each.length <= kept.length { each } else { Snapshot::default() });
        let lasting = job.marks[AFTER_QUESTION].max(job.marks[AFTER_RESULT]);
        Entry { snapshots, lasting, adapter: job.adapter, states: [kept.state, None], ..entry }
    }

    pub fn close(&mut self, mut entry: Entry) {
        entry.pages.truncate(entry.keys.len().div_ceil(self.room.page_tokens));
        entry.states[1] = None;
        self.idle.extend((!entry.keys.is_empty()).then_some(entry));
        self.idle.drain(..self.idle.len().saturating_sub(self.room.slots));
    }

    /// Gives it pages of its own up to this length, and a state to write. Idle entries make way, if need be.
    pub fn reserve(&mut self, entry: &mut Entry, length: usize, runner: &mut dyn Runner) -> Result<bool> {
        while !self.reserve_free(entry, length, runner)? {
            if self.idle.pop_front().is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the state is what `reserve` could not give it.
    pub fn lacks_state(&self, entry: &Entry) -> bool {
        self.room.states > 0 && entry.states[1].is_none()
    }

    /// For a runner that keeps each sequence in one piece, which it knows by its first page.
    pub fn is_held(&self, page: i32) -> bool {
        self.pages.used.get(page as usize).is_some_and(|lease| Arc::strong_count(lease) > 1)
    }

    fn reserve_free(&mut self, entry: &mut Entry, length: usize, runner: &mut dyn Runner) -> Result<bool> {
        entry.states[1] = entry.states[1].take().or_else(|| self.states.take());
        let begun = entry.pages.get_mut(entry.keys.len() / self.room.page_tokens);
        if let Some(shared) = begun.filter(|page| Arc::strong_count(page) > 2) {
            let Some(own) = self.pages.take() else { return Ok(false) };
            runner.copy_page(**shared, *own)?;
            *shared = own;
        }
        let needed = length.div_ceil(self.room.page_tokens);
        entry.pages.extend((entry.pages.len()..needed).map_while(|_| self.pages.take()));
        Ok(entry.pages.len() >= needed && !self.lacks_state(entry))
    }
}
