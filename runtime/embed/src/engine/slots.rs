//! What is cached of each of the latest conversations, and in which pages and recurrent states.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::{Job, Seat, common_prefix};
use crate::backend::{PAGE_TOKENS, Room, Runner, STATES_PER_SLOT, Span};

/// A recurrent state cannot be cut back, so a step reads one and writes another, and the first can be kept.
#[derive(Clone, Copy, Default)]
struct Snapshot {
    length: usize,
    state: usize,
}

#[derive(Default)]
struct Slot {
    tokens: Vec<u32>,
    pages: Vec<i32>,
    state: usize,
    snapshots: [Snapshot; 2], // at the last question, and at the last result of a tool
    lasting: usize,           // the tokens that its next turn is sure to repeat
    owner: Weak<Seat>,
    last_use: u64,
}

impl Slot {
    fn is_running(&self) -> bool {
        self.owner.upgrade().is_some_and(|seat| seat.is_running.load(Relaxed))
    }

    fn is_open(&self) -> bool {
        self.owner.strong_count() > 0
    }

    /// The latest state that has taken in no more than this many tokens.
    fn snapshot_within(&self, length: usize) -> Snapshot {
        let all = self.snapshots.into_iter().chain([Snapshot { length: self.tokens.len(), state: self.state }]);
        all.filter(|each| each.length <= length).max_by_key(|each| each.length).unwrap_or_default()
    }
}

pub struct Slots {
    slots: Vec<Slot>,
    free_pages: Vec<i32>, // the next to be taken is last, so that few are ever touched
    recurrent: bool,
    clock: u64,
}

impl Slots {
    pub fn new(room: Room, recurrent: bool) -> Self {
        let slots = (0..room.slots).map(|_| Slot::default()).collect();
        Self { slots, free_pages: (0..room.pages as i32).rev().collect(), recurrent, clock: 0 }
    }

    /// A slot with pages for all of the job's tokens, and how many of those it has. None until another job ends.
    pub fn claim(&mut self, job: &Job, runner: &mut dyn Runner) -> Option<(usize, usize)> {
        let own = self.slots.iter().position(|slot| slot.owner.as_ptr() == Arc::as_ptr(job.seat));
        let (index, kept) = match own {
            Some(index) => (index, self.slots[index].snapshot_within(job.first_row)),
            None => self.choose(job, runner)?,
        };
        let needed = job.tokens.len().div_ceil(PAGE_TOKENS);
        while self.slots[index].pages.len() + self.free_pages.len() < needed {
            let other = self.least_needed(|other, slot| other != index && !slot.pages.is_empty());
            // It gives up its own while it waits, or two jobs could wait for each other.
            self.clear(other.unwrap_or(index));
            runner.forget(other.unwrap_or(index));
            other?;
        }
        self.cut(index, kept, needed);
        self.clock += 1;
        let slot = &mut self.slots[index];
        (slot.owner, slot.lasting, slot.last_use) = (Arc::downgrade(job.seat), job.mark.length, self.clock);
        Some((index, kept.length))
    }

    pub fn next_span<'a>(&'a self, index: usize, job: &Job<'a>, chunk: usize) -> Span<'a> {
        let slot = &self.slots[index];
        let (start, mut end) = (slot.tokens.len(), job.tokens.len());
        if end - start > chunk + 1 {
            end = start + chunk; // one over, rather than leave the last token a pass of its own
        }
        if self.recurrent && job.mark.length > start {
            end = end.min(job.mark.length);
        }
        let is_spare = |state: &usize| *state != slot.state && slot.snapshots.iter().all(|kept| kept.state != *state);
        let written = (1 + index * STATES_PER_SLOT..).find(is_spare).expect("one is always spare");
        let (tokens, rows) = (&job.tokens[start..end], end.saturating_sub(job.first_row.max(start)));
        Span { slot: index, start, tokens, rows, pages: &slot.pages, states: [slot.state, written] }
    }

    pub fn commit(&mut self, index: usize, job: &Job, length: usize, state: usize) {
        let slot = &mut self.slots[index];
        slot.tokens.extend(&job.tokens[slot.tokens.len()..length]);
        slot.state = state;
        if length == job.mark.length {
            slot.snapshots[usize::from(job.mark.in_tool_loop)] = Snapshot { length, state };
        }
    }

    pub fn clear(&mut self, index: usize) {
        self.cut(index, Snapshot::default(), 0);
        self.slots[index] = Slot::default();
    }

    /// The conversation that the job goes on with, if taking it over saves more than it loses. Else the least needed.
    fn choose(&self, job: &Job, runner: &dyn Runner) -> Option<(usize, Snapshot)> {
        let shared = |index: usize| common_prefix(&self.slots[index].tokens, &job.tokens[..job.first_row]);
        let kept = |index: usize| {
            let length = runner.resumable(shared(index), job.tokens.len());
            if self.recurrent { self.slots[index].snapshot_within(length) } else { Snapshot { length, state: 0 } }
        };
        let is_continued = |&index: &usize| {
            let slot = &self.slots[index];
            !slot.is_open() && (shared(index) >= slot.lasting || 2 * kept(index).length >= slot.tokens.len())
        };
        let continued = (0..self.slots.len()).rev().filter(is_continued).max_by_key(|&index| kept(index).length);
        continued.or_else(|| self.least_needed(|_, _| true)).map(|index| (index, kept(index)))
    }

    fn least_needed(&self, among: impl Fn(usize, &Slot) -> bool) -> Option<usize> {
        let idle = self.slots.iter().enumerate().filter(|(index, slot)| among(*index, slot) && !slot.is_running());
        idle.min_by_key(|(_, slot)| (slot.is_open(), slot.last_use)).map(|(index, _)| index)
    }

    /// Go back to `kept`, and hold this many pages.
    fn cut(&mut self, index: usize, kept: Snapshot, pages: usize) {
        let slot = &mut self.slots[index];
        slot.tokens.truncate(kept.length);
        slot.state = kept.state;
        slot.snapshots = slot.snapshots.map(|each| if each.length <= kept.length { each } else { Snapshot::default() });
        self.free_pages.extend(slot.pages.drain(pages.min(slot.pages.len())..).rev());
        slot.pages.resize_with(pages, || self.free_pages.pop().expect("room was made"));
    }
}
