//! From spans to the inputs of a GPU's step.

use std::ffi::CStr;
use std::iter::repeat_n;

use super::probes;
use crate::backend::ort::{Element, FLOAT, INT, LONG};
use crate::backend::sight::Sight;
use crate::backend::{Room, Span};
use crate::file::metadata::{GpuSettings, Metadata};

const LEAST_REACH: usize = 512; // tokens, of a captured step
const LONGEST_WEBGPU_SPAN: usize = 31; // from 32 on it sums scores in fp16, and on some GPUs keeps stale ones

#[derive(PartialEq)]
pub struct Feed {
    pub name: &'static CStr,
    pub element: Element,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// With a width, it is a matrix.
fn feed<T: bytemuck::Pod>(name: &'static CStr, element: Element, width: Option<usize>, values: Vec<T>) -> Feed {
    let shape = [values.len() / width.unwrap_or(1)].into_iter().chain(width).collect();
    Feed { name, element, shape, bytes: bytemuck::cast_slice(&values).into() }
}

fn integers(name: &'static CStr, values: impl IntoIterator<Item = usize>) -> Feed {
    feed(name, INT, None, values.into_iter().map(|value| value as i32).collect())
}

/// Where each begins, and then the total.
fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    lengths.chain([0]).scan(0, |total, length| Some(std::mem::replace(total, *total + length))).collect()
}

pub struct Packer {
    pub spare_page: usize, // past those that the cache hands out, for the fillers of a batch
    pub spare_state: usize,
    room: Room,
    kv_heads: usize,
    longest_span: usize,
    least_tokens: usize,
}

impl Packer {
    pub fn new(metadata: &Metadata, is_cuda: bool, room: Room) -> Self {
        Self {
            spare_page: room.pages.max(probes::TOKENS.div_ceil(room.page_tokens) + 1),
            spare_state: 1 + room.states,
            kv_heads: metadata.kv_heads,
            longest_span: if is_cuda { usize::MAX } else { LONGEST_WEBGPU_SPAN },
            least_tokens: if metadata.gpu_settings.experts_have_zeros && !is_cuda { 2 } else { 1 },
            room,
        }
    }

    /// The page table comes first, and then the rows to keep. Steps that only decode come in a few shapes.
    pub fn feeds(&self, settings: &GpuSettings, spans: &[Span], is_decoding: bool) -> Vec<Feed> {
        let mut reach = spans.iter().map(|span| span.start + span.tokens.len()).max().unwrap_or(0);
        let tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let mut wanted = tokens.max(self.least_tokens);
        if is_decoding {
            (wanted, reach) = (wanted.next_power_of_two(), reach.max(LEAST_REACH).next_power_of_two());
        }
        let (width, pages, states) = (reach.div_ceil(self.room.page_tokens), vec![], [0, self.spare_state]);
        let filler = Span { tokens: vec![0], rows: 1, pages, states, ..Span::default() };
        let spans: Vec<_> = spans.iter().cloned().chain(repeat_n(filler, wanted - tokens)).collect();
        let bounds = starts(spans.iter().map(|span| span.tokens.len()));
        let mut kept: Vec<_> = spans.iter().zip(&bounds[1..]).flat_map(|(span, &end)| end - span.rows..end).collect();
        kept.resize(kept.len().max(self.least_tokens), 0);
        // The pieces of a span that is cut see each other, since all keys are written before any is read.
        let (mut table, mut pasts, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for span in &spans {
            for (index, piece) in span.tokens.chunks(self.longest_span).enumerate() {
                table.extend(span.pages.iter().copied().chain(repeat_n(self.spare_page as i32, width)).take(width));
                pasts.push(span.start + index * self.longest_span);
                lengths.push(piece.len());
            }
        }
        let mut feeds = vec![
            feed(c"page_table", INT, Some(width), table),
            integers(c"kept_rows", kept),
            integers(c"input_ids", spans.iter().flat_map(|span| &span.tokens).map(|&id| id as usize)),
            integers(c"span_starts", starts(lengths.iter().copied())),
            integers(c"past_lengths", pasts),
            integers(c"longest_span", repeat_n(0, lengths.into_iter().max().unwrap_or(0))), // only the length is read
            integers(c"reach", repeat_n(0, width * self.room.page_tokens)),
        ];
        if self.room.states > 0 {
            feeds.push(integers(c"sequence_starts", bounds));
            feeds.push(integers(c"read_states", spans.iter().map(|span| span.states[0])));
            let written = spans.iter().map(|span| span.states[1] as i64).collect();
            feeds.push(feed(c"written_states", LONG, Some(1), written));
        }
        feeds.into_iter().chain(self.positions_and_images(settings, &spans)).collect()
    }

    /// The angles are worked out here, since a shader's cosine may be far off beyond its first turn.
    fn positions_and_images(&self, settings: &GpuSettings, spans: &[Span]) -> Vec<Feed> {
        let (sight, pairs, width) = (Sight::of(spans), settings.frequencies.len(), settings.image_width);
        // The first row turns nothing, and is for the values.
        let (mut cosines, mut sines, mut rope_rows) = (vec![1.0; pairs], vec![0.0; pairs], Vec::new());
        let positions = spans.iter().flat_map(|span| (span.start as i64..).take(span.tokens.len()));
        for ((position, offset), row) in positions.zip(&sight.offsets).zip(1_i64..) {
            for (pair, frequency) in settings.frequencies.iter().enumerate() {
                let angle = (position + offset[settings.axes.get(pair).copied().unwrap_or(0)]) as f32 * frequency;
                cosines.push(angle.cos() * settings.amplitude);
                sines.push(angle.sin() * settings.amplitude);
            }
            rope_rows.extend(repeat_n(row, settings.heads + self.kv_heads).chain(repeat_n(0, self.kv_heads)));
        }
        let mut feeds = vec![feed(c"cos", FLOAT, Some(pairs), cosines), feed(c"sin", FLOAT, Some(pairs), sines)];
        feeds.push(feed(c"rope_rows", LONG, Some(1), rope_rows));
        if width > 0 {
            let (mut rows, mut is_text) = (vec![0.0; sight.offsets.len() * width], vec![1.0_f32; sight.offsets.len()]);
            for (&place, row) in sight.places.iter().zip(sight.rows.chunks(width)) {
                rows[place as usize * width..][..width].copy_from_slice(row);
                is_text[place as usize] = 0.0;
            }
            feeds.extend([feed(c"image_rows", FLOAT, Some(width), rows), feed(c"is_text", FLOAT, Some(1), is_text)]);
        }
        feeds
    }
}
