//! Hold a GPU to the CPU's results, which the export has stored. Vendors' shaders differ, and some are wrong.

use crate::Result;
use crate::backend::{Room, Runner, Span};
use crate::file::metadata::Metadata;

const START: usize = 264;
const ENDING: usize = 16;
pub const TOKENS: usize = START + ENDING;
const WORST_MULTIPLE: f32 = 8.0; // of the limit, which is for the median row
const NAMES: [&str; 4] = ["a long prompt", "shared pages", "a decode", "a batch"];

/// Reads the start, and then both endings over its pages: at first in pieces, and then alone and together in turns.
pub fn check(runner: &mut dyn Runner, metadata: &Metadata, room: Room) -> Result<()> {
    let (probe, count) = (&metadata.gpu_probe, TOKENS.div_ceil(room.page_tokens));
    let (mut errors, mut done) = ([(); 4].map(|()| Vec::new()), [0; 3]);
    let pages = |part| (0..count as i32 - 1).chain([count as i32 - i32::from(part < 2)]).collect();
    let (limit, spread) = (probe.limit, if probe.spread > 0.0 { probe.spread } else { 1.0 });
    let mut states = [[0, 1], [1, 2], [1, 3]];
    let turns = [(2, vec![(1, 1)]), (3, vec![(1, 1), (2, 1)]), (2, vec![(1, 1)]), (3, vec![(2, 1), (1, 1)])];
    let openings = [(0, vec![(0, ENDING)]), (1, vec![(2, 9), (1, 5)])]; // a name, and some parts with their rows
    for (name, parts) in openings.into_iter().chain(turns.into_iter().cycle().take(10)) {
        let span = |&(part, rows): &(usize, usize)| {
            let start = if part == 0 { 0 } else { START + done[part] };
            let tokens = if part == 0 { &probe.start } else { &probe.endings[part - 1][done[part]..][..rows] }.into();
            Span { start, tokens, rows, pages: pages(part), states: states[part], ..Span::default() }
        };
        let mut outputs = runner.forward(&Vec::from_iter(parts.iter().map(span)))?;
        let owners = parts.iter().flat_map(|&(part, rows)| std::iter::repeat_n(part, rows));
        for (row, part) in outputs[0].rows(metadata.output_size()).zip(owners) {
            let (columns, values) = (&probe.columns[part][done[part]], &probe.values[part][done[part]]);
            let squares = columns.iter().zip(values).map(|(&column, value)| (row.logits[column] - value).powi(2));
            let error = (squares.sum::<f32>() / values.len() as f32).sqrt() / spread;
            errors[name].push(if row.check_finite().is_ok() { error } else { f32::INFINITY });
            done[part] += 1;
        }
        // Each ending goes to and fro between two states.
        parts.iter().for_each(|&(part, _)| states[part] = [states[part][1], 1 + ((states[part][1] - 1) ^ 1)]);
        if name == 0 {
            runner.copy_page(count - 1, count)?;
        }
    }
    // Rounding makes a router choose another expert here and there, which moves those rows a long way.
    let most = if metadata.gpu_settings.experts { f32::MAX } else { WORST_MULTIPLE * limit };
    for (name, mut errors) in NAMES.into_iter().zip(errors) {
        errors.sort_by(f32::total_cmp);
        let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
        ensure!(
            median <= limit && worst <= most,
            Failed: "the GPU gives wrong results for this model: on {name}, it is off from the CPU by {median:.4} \
             (limit {limit:.4}), and {worst:.4} at worst. Use device cpu"
        );
    }
    Ok(())
}
