//! The file's own graph on ONNX Runtime's kernels, with each sequence's cache bound in place.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};

use super::ort::{FLOAT, HALF, LONG, Runtime, Session, View};
use super::room::untouched;
use super::sight::Sight;
use super::{Output, Room, Runner, Span};
use crate::Result;
use crate::file::Export;
use crate::file::metadata::Metadata;

const LEAST_CAPACITY: usize = 256;
const ROW_TILE: usize = 4; // quantized kernels take rows in groups, and sum a leftover row in another order

pub struct Stock {
    session: Session, // first, so that it is freed before the memory that it reads
    _linked_weights: Option<Mmap>,
    metadata: Arc<Metadata>,
    cache_names: Vec<[CString; 2]>, // each past, and its present
    state_names: Vec<[CString; 2]>,
    caches: HashMap<i32, (usize, MmapMut)>, // by first page: a capacity, and [keys or values, heads, capacity, head_dim]
    states: MmapMut,
    page_tokens: usize,
}

impl Stock {
    pub fn new(runtime: &'static Runtime, export: &Export, room: Room, threads: usize) -> Result<Self> {
        let metadata = export.metadata.clone();
        let settings = runtime.settings(threads)?;
        if metadata.graph == "portable" {
            settings.set("session.disable_quant_qdq", "1")?; // dequantize once, and not at every step
        }
        // ONNX Runtime will not follow a link from the model's folder to weights elsewhere.
        let is_linked = !metadata.data_file.is_empty() && export.weights.path.is_symlink();
        let linked_weights = is_linked.then(|| export.weights.map()).transpose()?;
        if let Some(bytes) = &linked_weights {
            unsafe { settings.lend_data_file(&metadata.data_file, bytes) }?;
        }
        let names = |recurrent: bool, past: &str, parts: [&str; 2]| {
            let layers = (0..metadata.layers).filter(|layer| metadata.recurrent_layers.contains(layer) == recurrent);
            let name = |side, layer, part| CString::new(format!("{side}.{layer}.{part}")).expect("no NUL");
            layers.flat_map(|layer| parts.map(|part| [past, "present"].map(|side| name(side, layer, part)))).collect()
        };
        Ok(Self {
            session: settings.open_file(&export.path).map_err(|cause| cause.about(export.path.display()))?,
            _linked_weights: linked_weights,
            cache_names: names(false, "past_key_values", ["key", "value"]),
            state_names: names(true, "past", ["conv", "recurrent"]),
            caches: HashMap::new(),
            page_tokens: room.page_tokens,
            states: room.state_pool(&metadata)?,
            metadata,
        })
    }

    fn make_room(&mut self, span: &Span) -> Result<()> {
        let (needed, metadata) = (span.pages.len() * self.page_tokens, &self.metadata);
        if self.caches.get(&span.pages[0]).is_some_and(|(capacity, _)| *capacity >= needed.min(metadata.max_positions))
        {
            return Ok(());
        }
        let capacity = needed.max(LEAST_CAPACITY).next_power_of_two().min(metadata.max_positions);
        let row = metadata.head_dim * if metadata.cache_type == "float16" { 2 } else { 4 };
        let mut cache = untouched(self.cache_names.len() * metadata.kv_heads * capacity * row)?;
        if let Some((old_capacity, old)) = self.caches.get(&span.pages[0]) {
            for (target, source) in cache.chunks_mut(capacity * row).zip(old.chunks(old_capacity * row)) {
                target[..span.start * row].copy_from_slice(&source[..span.start * row]);
            }
        }
        self.caches.insert(span.pages[0], (capacity, cache));
        Ok(())
    }

    fn run(&mut self, span: &Span) -> Result<Output> {
        self.make_room(span)?;
        let (metadata, (capacity, cache)) = (&self.metadata, self.caches.get_mut(&span.pages[0]).expect("just made"));
        let ids: Vec<i64> = span.tokens.iter().map(|&id| id.into()).collect();
        let (mask, keep) = (vec![1_i64; span.start + ids.len()], [span.rows.max(1) as i64]);
        let mut inputs = vec![
            View::of(c"input_ids", LONG, &[1, ids.len()], &ids),
            View::of(c"attention_mask", LONG, &[1, mask.len()], &mask),
            View::of(c"num_logits_to_keep", LONG, &[], &keep),
        ];
        let (sight, mut targets) = (Sight::of(std::slice::from_ref(span)), Vec::new());
        inputs.extend(sight.inputs());
        let (element, bytes) = (if metadata.cache_type == "float16" { HALF } else { FLOAT }, cache.len());
        for ([past, present], memory) in self.cache_names.iter().zip(cache.chunks_mut(bytes / self.cache_names.len())) {
            let view = View::written(past, element, &[1, metadata.kv_heads, *capacity, metadata.head_dim], memory);
            targets.push(view.renamed(present));
            inputs.push(view);
        }
        if let size @ 1.. = 4 * metadata.state_floats() {
            let states = self.states.get_disjoint_mut(span.states.map(|state| state * size..(state + 1) * size));
            let [mut read, mut written] = states.expect("a step never writes the state that it reads");
            let shapes = [&metadata.conv_shape, &metadata.recurrent_shape].map(|shape| [&[1], &shape[..]].concat());
            for ([past, present], shape) in self.state_names.iter().zip(shapes.iter().cycle()) {
                let part = ..4 * shape.iter().product::<usize>();
                inputs.push(View::written(past, FLOAT, shape, read.split_off_mut(part).expect("sizes add up")));
                targets.push(View::written(present, FLOAT, shape, written.split_off_mut(part).expect("sizes add up")));
            }
        }
        let logits = self.session.run(&inputs, &targets, &[c"logits"])?.swap_remove(0);
        Ok(Output { logits: Box::new(logits), shortlists: Vec::new() })
    }
}

impl Runner for Stock {
    /// The graph gives a row even where none is wanted.
    fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>> {
        spans
            .iter()
            .filter_map(|span| self.run(span).map(|output| (span.rows > 0).then_some(output)).transpose())
            .collect()
    }

    fn copy_page(&mut self, _: usize, _: usize) -> Result<()> {
        unreachable!("its sequences share no pages")
    }

    /// A quantized model turns any rounding difference from a cold run into another answer. One token alone takes
    /// another attention kernel.
    fn resumable(&self, found: usize, prompt_tokens: usize) -> usize {
        let length = found.min(prompt_tokens.saturating_sub(2));
        if self.state_names.is_empty() { length / ROW_TILE * ROW_TILE } else { length }
    }

    fn keep_only(&mut self, is_held: &dyn Fn(i32) -> bool) {
        self.caches.retain(|&page, _| is_held(page));
    }
}
