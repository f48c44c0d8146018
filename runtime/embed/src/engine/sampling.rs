//! Logits to a token, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

use std::collections::HashMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::backend::Shortlist;
use crate::options::{Options, Sampling};

const LEAST_TEMPERATURE: f32 = 1e-6; // below this, sampling is greedy and dividing overflows
const GROUP: usize = 512;

type Scored = (u32, f32);

pub struct Sampler {
    settings: Sampling,
    bias: Vec<Scored>,
    seen: HashMap<u32, f32>, // each token that has occurred, and how often in the answer
    random: ChaCha8Rng,      // whose stream is the same on every system
}

impl Sampler {
    pub fn new(options: &Options, prompt: &[u32]) -> Self {
        Self {
            settings: options.sampling,
            bias: options.logit_bias.clone(),
            seen: prompt.iter().map(|&id| (id, 0.0)).collect(),
            random: ChaCha8Rng::seed_from_u64(options.seed.unwrap_or_else(rand::random)),
        }
    }

    /// For the penalties.
    pub fn count(&mut self, token: u32) {
        *self.seen.entry(token).or_default() += 1.0;
    }

    /// Overwrites the logits.
    pub fn sample(&mut self, logits: &mut [f32]) -> u32 {
        for &(id, bias) in &self.bias {
            logits[id as usize] += bias;
        }
        for (&id, &times) in &self.seen {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = self.penalized(*logit, times);
            }
        }
        match self.candidates() {
            0 => self.draw(logits) as u32,
            count => self.draw_among(likeliest(logits, count)),
        }
    }

    /// None if it takes the whole row to tell.
    pub fn sample_shortlist(&mut self, shortlist: &Shortlist, vocabulary: usize) -> Option<u32> {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        // These can lift a token from outside the list.
        if !self.bias.is_empty() || repetition_penalty < 1.0 || presence_penalty < 0.0 || frequency_penalty < 0.0 {
            return None;
        }
        let listed = shortlist.best.iter().filter(|(id, _)| (*id as usize) < vocabulary);
        let mut best: Vec<Scored> =
            listed.map(|&(id, logit)| (id, self.seen.get(&id).map_or(logit, |&n| self.penalized(logit, n)))).collect();
        let count = self.candidates();
        let least = keep_best(&mut best, count)?;
        (least > shortlist.bound).then(|| self.draw_among(best))
    }

    /// 0 for all.
    fn candidates(&self) -> usize {
        if self.settings.temperature < LEAST_TEMPERATURE { 1 } else { self.settings.top_k }
    }

    fn penalized(&self, logit: f32, times: f32) -> f32 {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let logit = if logit < 0.0 { logit * repetition_penalty } else { logit / repetition_penalty };
        if times > 0.0 { logit - (presence_penalty + frequency_penalty * times) } else { logit }
    }

    fn draw_among(&mut self, best: Vec<Scored>) -> u32 {
        if self.settings.temperature < LEAST_TEMPERATURE {
            return best[0].0;
        }
        best[self.draw(&mut best.iter().map(|(_, logit)| *logit).collect::<Vec<_>>())].0
    }

    /// By rejection, which spares a sort. Whatever is no likelier than a rejected entry is out too, so it is quick.
    fn draw(&mut self, weights: &mut [f32]) -> usize {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let highest = highest(weights);
        weights.iter_mut().for_each(|weight| *weight = ((*weight - highest) / temperature).exp());
        let (total, mut rejected) = (sum_above(weights, 0.0), 0.0);
        loop {
            let group = self.pick(weights.chunks(GROUP).map(|group| sum_above(group, rejected)).collect());
            let members = weights[group * GROUP..].iter().take(GROUP);
            let index = group * GROUP + self.pick(members.map(|&w| if w > rejected { w } else { 0.0 }).collect());
            let weight = weights[index];
            if weight == 1.0 || weight >= min_p && (top_p == 1.0 || sum_above(weights, weight) < top_p * total) {
                return index;
            }
            rejected = weight;
        }
    }

    fn pick(&mut self, weights: Vec<f32>) -> usize {
        let mut left = self.random.random::<f64>() * weights.iter().map(|&weight| f64::from(weight)).sum::<f64>();
        let reaches = |&weight: &f32| {
            left -= f64::from(weight);
            left < 0.0
        };
        weights.iter().position(reaches).or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
    }
}

pub fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let highest = highest(logits);
    let total = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
    logits.iter().map(|logit| logit - highest - total).collect()
}

/// The best `count`, and any that tie with the last, in order.
pub fn likeliest(logits: &[f32], count: usize) -> Vec<Scored> {
    // The count-th highest of the groups' maxima is a floor, found in one quick pass.
    let mut maxima: Vec<Scored> = logits.chunks(GROUP).map(|group| (0, highest(group))).collect();
    let floor = keep_best(&mut maxima, count.max(1)).unwrap_or(f32::NEG_INFINITY);
    let mut best = (0..).zip(logits.iter().copied()).filter(|(_, logit)| *logit >= floor).collect();
    keep_best(&mut best, count);
    best
}

/// Sorts them, and drops all below the count-th, whose logit it returns if there is one.
fn keep_best(scored: &mut Vec<Scored>, count: usize) -> Option<f32> {
    scored.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let least = scored.get(count.checked_sub(1)?)?.1;
    scored.retain(|(_, logit)| *logit >= least);
    Some(least)
}

fn highest(values: &[f32]) -> f32 {
    in_lanes(values, f32::NEG_INFINITY, |most, value| if value > most { value } else { most })
        .into_iter()
        .fold(f32::MIN, f32::max)
}

fn sum_above(weights: &[f32], least: f32) -> f32 {
    in_lanes(weights, 0.0, |sum, weight| sum + if weight > least { weight } else { 0.0 }).iter().sum()
}

/// Sixteen folds side by side, which the compiler may turn into vectors.
fn in_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; 16] {
    let (mut lanes, (whole, rest)) = ([start; 16], values.as_chunks::<16>());
    for chunk in whole {
        lanes = std::array::from_fn(|lane| fold(lanes[lane], chunk[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &value)| *lane = fold(*lane, value));
    lanes
}
