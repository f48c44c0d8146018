//! The scheduler and the cache, over a runner whose tokens show any wrong page, state or position.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rand::Rng;

use super::{Engine, Job, Marks, Reader, Seat};
use crate::Result;
use crate::backend::{Backend, Output, Room, Row, Runner, Span};
use crate::tests::rounds;

const PAGE: usize = 4;

type Model = fn(&[u32]) -> u32;

fn hashing(tokens: &[u32]) -> u32 {
    tokens.iter().fold(7_u32, |hash, token| (hash ^ token).wrapping_mul(0x0100_0193).rotate_left(9)) % 3
}

#[derive(Default)]
struct Counts {
    steps: AtomicUsize,
    tokens: AtomicUsize,
}

struct Fake {
    model: Model,
    pages: Vec<u32>,
    states: Vec<Vec<u32>>,
    counts: Arc<Counts>,
}

impl Runner for Fake {
    fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>> {
        let place = |span: &Span, position: usize| span.pages[position / PAGE] as usize * PAGE + position % PAGE;
        for span in spans {
            (span.start..).zip(&span.tokens).for_each(|(position, &token)| self.pages[place(span, position)] = token);
            self.counts.tokens.fetch_add(span.tokens.len(), Relaxed);
        }
        self.counts.steps.fetch_add(1, Relaxed);
        let mut logits = Vec::new();
        for span in spans {
            let all: Vec<_> = (0..span.start + span.tokens.len()).map(|n| self.pages[place(span, n)]).collect();
            if self.states.len() > 1 {
                assert_eq!(self.states[span.states[0]], all[..span.start]);
                self.states[span.states[1]] = all.clone();
            }
            logits.extend((all.len() - span.rows..all.len()).map(|last| (self.model)(&all[..=last]) as f32));
        }
        Ok(vec![Output { logits: Box::new(logits), shortlists: Vec::new() }])
    }

    fn copy_page(&mut self, source: usize, target: usize) -> Result<()> {
        self.pages.copy_within(source * PAGE..(source + 1) * PAGE, target * PAGE);
        Ok(())
    }
}

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    length: usize,
    fetched: usize,
    cached: Option<usize>,
}

impl Reader for Answer {
    fn take(&mut self, row: Row) -> Result<Option<u32>> {
        self.tokens.push(row.logits[0] as u32);
        Ok((self.tokens.len() < self.length).then_some(row.logits[0] as u32))
    }

    fn note_progress(&mut self, cached: usize, _: usize) {
        self.cached.get_or_insert(cached);
    }

    fn unread(&self) -> usize {
        self.tokens.len() - self.fetched
    }
}

fn engine(model: Model, slots: usize, pages: usize, states: usize, is_paged: bool) -> (Engine, Arc<Counts>) {
    let room = Room { slots, pages, page_tokens: PAGE, page_bytes: 0, states, context: pages * PAGE, is_paged };
    let counts = Arc::<Counts>::default();
    let runner = Fake { model, pages: vec![9; pages * PAGE], states: vec![vec![]; 1 + states], counts: counts.clone() };
    let check_weights = Box::new(|| Ok(()));
    (Engine::new(Backend { runner: Box::new(runner), room, width: 1, tower: None, check_weights }), counts)
}

fn ask(prompt: &[u32], length: usize, marks: Marks, speculate: bool) -> Arc<Mutex<Seat<Answer>>> {
    let keys = prompt.iter().map(|&token| token.into()).collect();
    let job = Job { keys, first_row: prompt.len() - 1, marks, speculate, ..Job::default() };
    Seat::new(job, Answer { length, ..Answer::default() })
}

/// None after the last.
fn fetch(engine: &Engine, seat: &Arc<Mutex<Seat<Answer>>>) -> Option<u32> {
    engine.wait(seat.clone()).unwrap();
    let answer = &mut seat.lock().reader;
    answer.tokens.get(answer.fetched).copied().inspect(|_| answer.fetched += 1)
}

#[test]
fn every_answer_is_that_of_its_own_tokens_whatever_shares_the_cache() {
    rounds(|random| {
        let (slots, pages) = (random.random_range(1..4), random.random_range(16..40));
        let (engine, _) = engine(hashing, slots, pages, 4 * slots * random.random_range(0..2), random.random_bool(0.8));
        let (mut known, mut open) = (vec![vec![1]], Vec::new());
        for _ in 0..150 {
            if open.is_empty() || random.random_bool(0.15) {
                let mut prompt: Vec<u32> = known[random.random_range(0..known.len())].clone();
                prompt.truncate(random.random_range(1..36));
                prompt.extend((0..random.random_range(0..9)).map(|_| random.random_range(0..3)));
                let marks = [(); 4].map(|()| random.random_range(0..prompt.len()));
                open.push((ask(&prompt, random.random_range(1..20), marks, random.random()), prompt));
            }
            let index = random.random_range(0..open.len());
            let (seat, tokens) = &mut open[index];
            match fetch(&engine, seat).filter(|_| random.random_bool(0.97)) {
                Some(token) => {
                    assert_eq!(token, hashing(tokens));
                    tokens.push(token);
                }
                None => known.push(open.remove(index).1),
            }
        }
    });
}

#[test]
fn nine_answers_that_are_read_in_turn_cost_no_more_than_each_alone() {
    for (pages, states, is_paged) in [(400, 0, true), (400, 32, true), (400, 4, true), (400, 0, false), (70, 0, true)] {
        let (engine, counts) = engine(hashing, 8, pages, states, is_paged);
        let seats = Vec::from_iter((0..9).map(|n| ask(&[n + 3; 100], 30, [0; 4], false)));
        (0..30).for_each(|_| assert!(seats.iter().all(|seat| fetch(&engine, seat).is_some())));
        assert_eq!(counts.tokens.load(Relaxed), 9 * 129, "{pages} {states}");
        assert!(!is_paged || pages < 400 || states == 4 || counts.steps.load(Relaxed) < 45);
    }
}

#[test]
fn an_answer_that_nobody_reads_gives_way() {
    let (engine, counts) = engine(hashing, 1, 500, 0, true);
    let (left, other) = (ask(&[4; 100], 1900, [0; 4], false), ask(&[5; 1950], 1, [0; 4], false));
    assert!(fetch(&engine, &left).and(fetch(&engine, &other)).is_some());
    assert!(counts.steps.load(Relaxed) < 300);
}

#[test]
fn a_cancelled_answer_costs_nothing_more_though_it_is_kept() {
    let (engine, counts) = engine(hashing, 2, 500, 0, true);
    let (cancelled, other) = (ask(&[4; 10], 99, [0; 4], false), ask(&[5; 10], 9, [0; 4], false));
    fetch(&engine, &cancelled);
    cancelled.lock().is_cancelled.store(true, Relaxed);
    assert_eq!(std::iter::from_fn(|| fetch(&engine, &other)).count(), 9);
    assert_eq!(counts.tokens.load(Relaxed), 10 + 18);
}

#[test]
fn a_copied_passage_takes_few_steps() {
    let (engine, counts) = engine(|tokens| tokens[tokens.len() - 50], 1, 100, 0, true);
    let seat = ask(&Vec::from_iter(0..50), 100, [0; 4], true);
    assert!(std::iter::from_fn(|| fetch(&engine, &seat)).eq((0..50).chain(0..50)));
    assert!(counts.steps.load(Relaxed) < 25);
}

#[test]
fn a_hybrid_resumes_from_no_snapshot_of_other_tokens() {
    let (engine, _) = engine(hashing, 1, 64, 4, true);
    let resumed = |prompt: &[u32], marks| {
        let seat = ask(prompt, 1, marks, false);
        fetch(&engine, &seat).and_then(|_| seat.lock().reader.cached)
    };
    let parting_at = |place: usize| [vec![2; place], vec![3; 10]].concat();
    assert_eq!(resumed(&[1; 20], [0, 0, 10, 0]), Some(0));
    assert_eq!(resumed(&[2; 40], [0, 0, 0, 30]), Some(0));
    assert_eq!(resumed(&parting_at(35), [0, 0, 0, 30]), Some(30));
    assert_eq!(resumed(&parting_at(15), [0, 0, 0, 20]), Some(0));
}
