//! Chooses the spans of a step, runs them, and hands out their rows.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::cache::{Cache, Entry};
use super::{AFTER_SHARED, Job, Reader, Seat, lookup};
use crate::backend::{Backend, Image, Row, Span};
use crate::error::catching;
use crate::{Error, Result};

const PREFILL_CHUNK: usize = 256;
const SHARED_CHUNK: usize = 64; // while others decode, whose pause it is
const MOST_UNREAD: usize = 256;
const LEAST_SHARED: usize = 32; // tokens that are worth a snapshot
const MOST_GUESSING: usize = 2; // in a larger batch, more rows cost what they would gain

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Awaited,
    Ahead,   // of its owner: it comes along in steps, which costs little
    Resting, // it is far ahead, and gives up its memory to any other
}

struct Work {
    job: Job,
    seat: Weak<Mutex<Seat<dyn Reader>>>,
    entry: Option<Entry>,
    need: Need,
    cached: usize,
    last_step: u64,
    is_blocked: bool, // it found no room
}

impl Work {
    fn is_decoding(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.keys.len() + 1 == self.job.keys.len()) && self.unseen().is_none()
    }

    /// The image that it cannot go on without.
    fn unseen(&self) -> Option<&Arc<Image>> {
        let read = self.entry.as_ref()?.keys.len();
        self.job.images.iter().find(|image| image.tokens().contains(&read) && image.rows.get().is_none())
    }

    fn fail(&mut self, error: Error) {
        self.seat.upgrade().inspect(|seat| seat.lock().outcome = Some(Err(error)));
        self.entry = None;
    }
}

pub struct Scheduler {
    backend: Backend,
    cache: Cache,
    works: Vec<Work>, // the oldest first
    batch: Vec<(usize, Span)>,
    clock: u64,
}

impl Scheduler {
    pub fn new(backend: Backend) -> Self {
        Self { cache: Cache::new(backend.room), backend, works: Vec::new(), batch: Vec::new(), clock: 0 }
    }

    /// Gives any image that the caller is to look at before the next step.
    pub fn step(&mut self, caller: &Arc<Mutex<Seat<dyn Reader>>>) -> Option<Arc<Image>> {
        let (seat, need) = (Arc::downgrade(caller), Need::Awaited);
        let work =
            |job| Work { job, seat: seat.clone(), entry: None, need, cached: 0, last_step: 0, is_blocked: false };
        self.works.extend(caller.lock().job.take().map(work));
        self.sweep();
        self.plan();
        let (indices, spans): (Vec<_>, Vec<_>) = self.batch.drain(..).unzip();
        if let Err(error) = catching(|| self.run(&indices, &spans)) {
            indices.iter().for_each(|&index| self.works[index].fail(error.clone()));
        }
        let waiting = self.works.iter().filter(|work| spans.is_empty() || work.seat.ptr_eq(&seat));
        waiting.filter_map(Work::unseen).next().cloned()
    }

    fn sweep(&mut self) {
        self.works.retain_mut(|work| {
            let need = work.seat.upgrade().and_then(|seat| match &*seat.lock() {
                seat if seat.outcome.is_some() || seat.is_cancelled.load(Relaxed) => None,
                seat if seat.reader.unread() >= MOST_UNREAD => Some(Need::Resting),
                seat => Some(if seat.is_awaited { Need::Awaited } else { Need::Ahead }),
            });
            work.entry.take_if(|_| need.is_none()).into_iter().for_each(|entry| self.cache.close(entry));
            need.inspect(|&need| work.need = need).is_some()
        });
    }

    /// Up to `slots` sequences that decode, and a chunk of one prompt: that with the least left to read.
    fn plan(&mut self) {
        let room = self.backend.room;
        // Work that nobody waits for is still done if its memory is waited for.
        let is_short = self.works.iter().any(|work| work.is_blocked && work.need == Need::Awaited);
        let is_due = |work: &Work| match work.need {
            Need::Ahead => is_short || room.is_paged && work.is_decoding(),
            need => need == Need::Awaited,
        };
        let due = (0..self.works.len()).filter(|&index| is_due(&self.works[index]));
        let (mut decoding, mut reading): (Vec<_>, Vec<_>) = due.partition(|&index| self.works[index].is_decoding());
        decoding.sort_by_key(|&index| (self.works[index].need, self.works[index].last_step));
        reading.sort_by_cached_key(|&index| (self.works[index].need, self.left_to_read(index)));
        let may_guess = room.is_paged && room.states == 0 && decoding.len() <= MOST_GUESSING;
        for index in decoding {
            if self.batch.len() < room.slots && self.works[index].entry.is_some() && self.has_room(index) {
                self.add_span(index, 1, may_guess);
            }
        }
        let is_shared = room.is_paged && self.batch.iter().any(|(index, _)| self.works[*index].need == Need::Awaited);
        for index in reading {
            if self.has_room(index) && self.works[index].unseen().is_none() {
                return self.add_span(index, if is_shared { SHARED_CHUNK } else { PREFILL_CHUNK }, false);
            }
        }
    }

    fn has_room(&mut self, index: usize) -> bool {
        catching(|| self.make_room(index)).map_err(|error| self.works[index].fail(error)) == Ok(true)
    }

    fn open_entries(works: &[Work]) -> Vec<&Entry> {
        works.iter().filter_map(|work| work.entry.as_ref()).collect()
    }

    /// The most that any entry could spare the job, and the most that it has in common with one.
    fn best_start(&self, job: &Job) -> (usize, usize) {
        let open = Self::open_entries(&self.works);
        let starts = self.cache.sources(&open).map(|entry| self.cache.resumption(entry, job, &*self.backend.runner));
        starts.fold((0, 0), |most, (kept, shared)| (most.0.max(kept.length), most.1.max(shared)))
    }

    fn left_to_read(&self, index: usize) -> usize {
        let Work { job, entry, .. } = &self.works[index];
        job.keys.len() - entry.as_ref().map_or_else(|| self.best_start(job).0, |entry| entry.keys.len())
    }

    /// For all of its tokens. New work waits for memory, in order. Work that has begun may take that of younger work.
    fn make_room(&mut self, index: usize) -> Result<bool> {
        let is_new = self.works[index].entry.is_none();
        self.works[index].is_blocked = true;
        if is_new && self.works[..index].iter().any(|work| work.is_blocked && work.need == Need::Awaited) {
            return Ok(false);
        }
        let mut entry = self.works[index].entry.take().unwrap_or_else(|| self.begin(index));
        while !self.cache.reserve(&mut entry, self.works[index].job.keys.len(), &mut *self.backend.runner)? {
            if self.cache.lacks_state(&entry) && self.drop_a_snapshot(&mut entry) {
                continue;
            }
            let may_pause = |(other, work): &(usize, &mut Work)| {
                let is_free = work.entry.is_some() && self.batch.iter().all(|(planned, _)| planned != other);
                is_free && (work.need == Need::Resting || !is_new && *other > index)
            };
            let paused =
                self.works.iter_mut().enumerate().filter(may_pause).max_by_key(|(_, w)| w.need == Need::Resting);
            let Some(theirs) = paused.and_then(|(_, work)| work.entry.take()) else {
                if is_new {
                    self.cache.close(entry)
                } else {
                    self.works[index].entry = Some(entry)
                }
                return Ok(false);
            };
            self.cache.close(theirs);
        }
        (self.works[index].entry, self.works[index].is_blocked) = (Some(entry), false);
        Ok(true)
    }

    fn begin(&mut self, index: usize) -> Entry {
        let (_, shared) = self.best_start(&self.works[index].job);
        let entry = self.cache.open(&self.works[index].job, &Self::open_entries(&self.works), &*self.backend.runner);
        let work = &mut self.works[index];
        work.cached = entry.keys.len();
        if shared >= work.cached + LEAST_SHARED {
            work.job.marks[AFTER_SHARED] = work.job.marks[AFTER_SHARED].max(shared);
        }
        entry
    }

    fn drop_a_snapshot(&mut self, own: &mut Entry) -> bool {
        let entries = self.works.iter_mut().filter_map(|work| work.entry.as_mut()).chain([own]);
        let kept = entries.flat_map(|entry| entry.snapshots.iter_mut().enumerate()).filter(|(_, each)| each.length > 0);
        kept.min_by_key(|(mark, _)| *mark).map(|(_, snapshot)| std::mem::take(snapshot)).is_some()
    }

    fn add_span(&mut self, index: usize, chunk: usize, may_guess: bool) {
        let (room, Work { job, entry, last_step, .. }) = (self.backend.room, &mut self.works[index]);
        let entry = entry.as_mut().expect("room was made");
        let (start, length) = (entry.keys.len(), job.keys.len());
        // One over, rather than leave the last token a pass of its own.
        let most = if length - start > chunk + 1 { start + chunk } else { length };
        let unseen = job.images.iter().filter(|image| image.rows.get().is_none()).map(|image| image.start);
        let marks = job.marks.into_iter().filter(|_| room.states > 0);
        let end = unseen.chain(marks).filter(|&stop| stop > start).fold(most, usize::min);
        let mut tokens: Vec<u32> = job.keys[start..end].iter().map(|&key| key as u32).collect();
        if may_guess && job.speculate {
            tokens.extend(lookup::guesses(&job.keys).take(room.context - length));
            if self.cache.reserve(entry, start + tokens.len(), &mut *self.backend.runner) != Ok(true) {
                tokens.truncate(1);
            }
        }
        let rows = (start + tokens.len()).saturating_sub(job.first_row.max(start));
        let (pages, states, adapter, images) = (entry.pages(), entry.states(), job.adapter, job.images.clone());
        self.clock += 1;
        *last_step = self.clock;
        match images.iter().find_map(|image| image.rows.get()?.as_ref().err()) {
            Some(error) => self.works[index].fail(error.clone()),
            None => self.batch.push((index, Span { start, tokens, rows, pages, states, adapter, images })),
        }
    }

    fn run(&mut self, indices: &[usize], spans: &[Span]) -> Result<()> {
        self.backend.runner.keep_only(&|page| self.cache.is_held(page));
        let mut outputs = if spans.is_empty() { Vec::new() } else { self.backend.forward(spans)? };
        let mut rows = outputs.iter_mut().flat_map(|output| output.rows(self.backend.width));
        for (&index, span) in indices.iter().zip(spans) {
            let (work, rows) = (&mut self.works[index], rows.by_ref().take(span.rows).collect());
            if let Err(error) = catching(|| Self::hand_out(work, span, rows)) {
                work.fail(error);
            }
        }
        Ok(())
    }

    /// A guess counts if it is the token that was chosen there.
    fn hand_out(work: &mut Work, span: &Span, rows: Vec<Row>) -> Result<()> {
        let Some(seat) = work.seat.upgrade() else { return Ok(()) };
        let (mut seat, job) = (seat.lock(), &mut work.job);
        let (end, fed) = (span.start + span.tokens.len(), &span.tokens[span.tokens.len() - span.rows..]);
        seat.reader.note_progress(work.cached, end);
        let mut done = end - span.rows;
        for (row, &token) in rows.into_iter().zip(fed) {
            if job.keys.get(done).is_none_or(|&key| key as u32 != token) {
                break;
            }
            row.check_finite()?;
            job.keys.extend(seat.reader.take(row)?.map(u64::from));
            done += 1;
        }
        work.entry.as_mut().expect("it was planned").commit(job, done);
        job.first_row = job.first_row.max(done);
        seat.outcome = (done == job.keys.len()).then_some(Ok(()));
        Ok(())
    }
}
