//! How much the cache may hold.

use memmap2::MmapMut;

use super::machine;
use crate::Result;
use crate::file::metadata::Metadata;
use crate::options::Loading;

const PAGE_TOKENS: usize = 32;
const CUDA_PAGE_TOKENS: usize = 256; // its fast attention needs that
const STATES_PER_SLOT: usize = 4; // one to read, one to write, and two snapshots
const GPU_BYTES: usize = 1 << 30;

#[derive(Clone, Copy)]
pub struct Room {
    pub slots: usize,
    pub pages: usize,
    pub page_tokens: usize,
    pub page_bytes: usize,
    pub states: usize, // beside the blank one
    pub context: usize,
    pub is_paged: bool, // whether sequences can share pages and steps
}

impl Room {
    /// Recurrent states get up to half of the budget.
    pub fn new(metadata: &Metadata, asked: &Loading, kernels: &str, device: &str, cache_type: &str) -> Result<Self> {
        let page_tokens = if device == "cuda" { CUDA_PAGE_TOKENS } else { PAGE_TOKENS };
        let (page_bytes, memory) = (page_bytes(metadata, page_tokens, cache_type), machine::usable_memory());
        let budget = asked.cache_bytes.unwrap_or(if kernels == "gpu" { GPU_BYTES } else { memory / 2 }).min(memory);
        let slot_bytes = metadata.state_floats().saturating_mul(4 * STATES_PER_SLOT);
        let slots = (budget / 2 / slot_bytes.max(1)).clamp(1, asked.slots);
        let context = asked.context.unwrap_or(metadata.max_positions);
        let needed = asked.context.unwrap_or(1).div_ceil(page_tokens);
        let mut pages = budget.saturating_sub(slots * slot_bytes) / page_bytes;
        if asked.cache_bytes.is_none() {
            pages = pages.max(needed.min(memory / page_bytes));
        }
        ensure!(
            pages >= needed,
            OutOfMemory: "a cache for {} tokens takes {} bytes, and there is room for {} tokens; \
             ask for a smaller context, a narrower cache_type or more cache_bytes",
            needed * page_tokens,
            needed.saturating_mul(page_bytes).saturating_add(slot_bytes),
            pages * page_tokens
        );
        let pages = pages.min(slots * context.div_ceil(page_tokens));
        let (states, context) =
            (if slot_bytes > 0 { STATES_PER_SLOT * slots } else { 0 }, context.min(pages * page_tokens));
        Ok(Self { slots, pages, page_tokens, page_bytes, states, context, is_paged: kernels != "stock" })
    }

    pub fn state_pool(&self, metadata: &Metadata) -> Result<MmapMut> {
        untouched(metadata.state_floats().saturating_mul(4 * (1 + self.states)))
    }
}

/// `native/core/cache.h` draws the layout.
fn page_bytes(metadata: &Metadata, tokens: usize, cache_type: &str) -> usize {
    let elements = 2 * tokens * metadata.head_dim;
    let tile = match cache_type {
        "int8" => elements + 8 * tokens + 4 * metadata.head_dim,
        "fp16" => 2 * elements,
        _ => 4 * elements,
    };
    metadata.attention_layers() * metadata.kv_heads * tile
}

/// Address space alone: memory becomes resident as it is written.
pub fn untouched(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes)
        .map_err(|_| error!(OutOfMemory: "cannot set aside {} MiB for the cache; lower cache_bytes", bytes >> 20))
}
