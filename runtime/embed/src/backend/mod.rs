//! All that touches ONNX Runtime: one forward pass, on the native kernels or on stock ones.

mod machine;
mod native;
mod ort;
mod stock;

use memmap2::MmapMut;

use crate::Result;
use crate::file::Export;
use crate::file::metadata::Metadata;
use crate::options::Loading;
use native::{Kernels, Native};
use stock::Stock;

pub const PAGE_TOKENS: usize = 32;
pub const STATES_PER_SLOT: usize = 4; // one to read, one to write, and two snapshots

/// New tokens of one sequence.
pub struct Span<'a> {
    pub slot: usize,
    pub start: usize,
    pub tokens: &'a [u32],
    pub rows: usize, // output is wanted after this many of the last
    pub pages: &'a [i32],
    pub states: [usize; 2], // the recurrent state to read, and the one to write; state 0 is blank
}

/// The likeliest tokens of the last row, best first.
pub struct Shortlist {
    pub best: Vec<(u32, f32)>,
    pub bound: f32, // no other logit is higher; NaN if any is not finite
}

pub struct Output {
    logits: ort::Tensor,
    pub shortlist: Option<Shortlist>,
}

impl Output {
    pub fn logits(&mut self) -> &mut [f32] {
        self.logits.elements()
    }

    pub fn is_finite(&mut self) -> bool {
        self.shortlist.as_ref().is_some_and(|list| !list.bound.is_nan())
            || self.logits().iter().fold(true, |all, logit| all & logit.is_finite())
    }
}

pub trait Runner: Send {
    fn forward(&mut self, span: &Span) -> Result<Output>;

    /// How many of a prompt's tokens that are in the cache it can start after.
    fn resumable(&self, found: usize, _prompt_tokens: usize) -> usize {
        found
    }

    /// Nothing in this slot will be read again.
    fn forget(&mut self, _slot: usize) {}
}

#[derive(Clone, Copy)]
pub struct Room {
    pub slots: usize,
    pub pages: usize,
    pub context: usize,
}

pub struct Backend {
    pub runner: Box<dyn Runner>,
    pub room: Room,
    pub kernels: &'static str,
    pub why_stock: Option<String>,
    pub cache_type: String,
    pub threads: usize,
}

pub fn open(export: &Export, asked: &Loading) -> Result<Backend> {
    let (metadata, path) = (&*export.metadata, export.path.display());
    let device = asked.device.as_ref().unwrap_or(&metadata.device);
    ensure!(
        device == "cpu" && metadata.cache_type != "bfloat16",
        "device {device} is not supported by this library, nor is bf16; export {path} with --device cpu"
    );
    let most = metadata.max_positions;
    ensure!(asked.context <= Some(most), "context must be from 2 to this model's {most} tokens");
    let runtime = ort::Runtime::load(asked.onnxruntime.as_deref())?;
    let threads = asked.threads.unwrap_or_else(|| machine::default_threads(metadata.hidden_size));
    let reason = match native_kernels(export, asked) {
        Ok(kernels) => {
            let cache_type = asked.cache_type.as_ref().unwrap_or(&metadata.native_cache_type).clone();
            let room = room(metadata, asked, page_bytes(metadata, &cache_type))?;
            let runner = Box::new(Native::new(runtime, &kernels, export, &cache_type, room, threads)?);
            return Ok(Backend { runner, room, kernels: "native", why_stock: None, cache_type, threads });
        }
        Err(reason) => reason.0,
    };
    ensure!(asked.kernels != "native", "{path}: cannot run on the native kernels: {reason}");
    ensure!(!metadata.compact, "{path}: a compact file needs the native kernels, but {reason}");
    let own = if metadata.cache_type == "float16" { "fp16" } else { "fp32" };
    let wanted = asked.cache_type.as_deref().unwrap_or(own);
    ensure!(wanted == own, "on stock kernels this file's cache is {own}; {wanted} needs the native ones, but {reason}");
    let room = room(metadata, asked, page_bytes(metadata, own))?;
    let runner = Box::new(Stock::new(runtime, export, room, threads)?);
    Ok(Backend { runner, room, kernels: "stock", why_stock: Some(reason), cache_type: own.into(), threads })
}

/// The error says why they will not be used.
fn native_kernels(export: &Export, asked: &Loading) -> Result<Kernels> {
    let metadata = &export.metadata;
    ensure!(asked.kernels != "stock", "stock kernels were asked for");
    // An earlier release's fp32 file says that the kernels need integers, which is no longer so.
    let is_outdated = metadata.stock_only.contains("made with an integer");
    ensure!(metadata.stock_only.is_empty() || is_outdated, "{}", metadata.stock_only);
    ensure!(
        !metadata.native_graph.is_empty(),
        "this file has no native graph; export it again for the CPU, with the fused graph"
    );
    let is_rewritten = metadata.data_file.is_empty() && export.graph.end != metadata.graph_end;
    ensure!(!is_rewritten, "another tool has rewritten this file since its export");
    let kernels = Kernels::load()?;
    ensure!(
        kernels.instruction_set != "scalar" || asked.kernels == "native" || metadata.compact,
        "they are fast only on processors with AVX2, or with Arm's dot product"
    );
    Ok(kernels)
}

/// `native/core/cache.h` draws the layout.
fn page_bytes(metadata: &Metadata, cache_type: &str) -> usize {
    let elements = 2 * PAGE_TOKENS * metadata.head_dim;
    let tile = match cache_type {
        "int8" => elements + 8 * PAGE_TOKENS + 4 * metadata.head_dim,
        "fp16" => 2 * elements,
        _ => 4 * elements,
    };
    metadata.attention_layers() * metadata.kv_heads * tile
}

/// Recurrent states get up to half of the budget.
fn room(metadata: &Metadata, asked: &Loading, page_bytes: usize) -> Result<Room> {
    let memory = machine::usable_memory();
    let budget = asked.cache_bytes.unwrap_or(memory / 2).min(memory);
    let slot_bytes = metadata.state_floats().saturating_mul(4 * STATES_PER_SLOT);
    let slots = (budget / 2 / slot_bytes.max(1)).clamp(1, asked.slots);
    let context = asked.context.unwrap_or(metadata.max_positions);
    let needed = asked.context.unwrap_or(1).div_ceil(PAGE_TOKENS);
    let mut pages = budget.saturating_sub(slots * slot_bytes) / page_bytes;
    if asked.cache_bytes.is_none() {
        pages = pages.max(needed.min(memory / page_bytes));
    }
    ensure!(
        pages >= needed,
        "a cache for {} tokens takes {} bytes, and there is room for {} tokens; \
         ask for a smaller context, a narrower cache_type or more cache_bytes",
        needed * PAGE_TOKENS,
        needed.saturating_mul(page_bytes).saturating_add(slot_bytes),
        pages * PAGE_TOKENS
    );
    let pages = pages.min(slots * context.div_ceil(PAGE_TOKENS));
    Ok(Room { slots, pages, context: context.min(pages * PAGE_TOKENS) })
}

/// Address space alone: memory becomes resident as it is written.
fn untouched(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes)
        .map_err(|_| error!("cannot set aside {} MiB for the cache; lower cache_bytes", bytes >> 20))
}

fn state_pool(metadata: &Metadata, room: Room) -> Result<MmapMut> {
    untouched(metadata.state_floats().saturating_mul(4 * (1 + STATES_PER_SLOT * room.slots)))
}
