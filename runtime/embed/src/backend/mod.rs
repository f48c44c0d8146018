//! All that touches ONNX Runtime: one forward pass, on the native kernels, on stock ones or on a GPU.

mod gpu;
pub mod machine;
mod native;
mod ort;
mod room;
mod sight;
mod stock;

use std::ops::DerefMut;
use std::sync::Arc;

use memmap2::MmapMut;

use crate::Result;
use crate::file::Export;
use crate::options::Loading;
use native::{Kernels, Native};
pub use room::Room;
pub use sight::{Image, Tower};
use stock::Stock;

/// New tokens of one sequence.
#[derive(Clone, Default)]
pub struct Span {
    pub start: usize,
    pub tokens: Vec<u32>,
    pub rows: usize, // output is wanted after this many of the last
    pub pages: Vec<i32>,
    pub states: [usize; 2], // the recurrent state to read, and the one to write; state 0 is blank
    pub adapter: Option<usize>, // where it begins in the pool
    pub images: Vec<Arc<Image>>,
}

/// The likeliest tokens of a row, best first.
pub struct Shortlist {
    pub best: Vec<(u32, f32)>,
    pub bound: f32, // no other logit is higher; NaN if any is not finite
}

pub struct Output {
    pub logits: Box<dyn DerefMut<Target = [f32]> + Send>,
    pub shortlists: Vec<Shortlist>,
}

impl Output {
    pub fn rows(&mut self, width: usize) -> impl Iterator<Item = Row<'_>> {
        let mut shortlists = self.shortlists.iter();
        self.logits.chunks_mut(width).map(move |logits| Row { logits, shortlist: shortlists.next() })
    }
}

pub struct Row<'a> {
    pub logits: &'a mut [f32],
    pub shortlist: Option<&'a Shortlist>,
}

impl Row<'_> {
    pub fn check_finite(&self) -> Result<()> {
        ensure!(
            self.shortlist.is_some_and(|list| !list.bound.is_nan())
                || self.logits.iter().fold(true, |all, logit| all & logit.is_finite()),
            Failed: "the model gave non-finite logits (NaN or infinity): its weights are damaged, \
             or it overflows fp16 and needs a cache_type of fp32"
        );
        Ok(())
    }
}

pub trait Runner: Send {
    /// The rows of all spans, in order.
    fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>>;

    fn copy_page(&mut self, source: usize, target: usize) -> Result<()>;

    /// How many of a prompt's tokens that are in the cache it can start after.
    fn resumable(&self, found: usize, _prompt_tokens: usize) -> usize {
        found
    }

    /// No other page will be read again.
    fn keep_only(&mut self, _is_held: &dyn Fn(i32) -> bool) {}
}

pub struct Backend {
    pub runner: Box<dyn Runner>,
    pub room: Room,
    pub width: usize, // of a row
    pub tower: Option<Tower>,
    pub check_weights: Box<dyn FnMut() -> Result<()> + Send>,
}

impl Backend {
    pub fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>> {
        (self.check_weights)()?;
        let (outputs, rows) = (self.runner.forward(spans)?, spans.iter().map(|span| span.rows).sum::<usize>());
        let is_whole = outputs.iter().map(|output| output.logits.len()).sum::<usize>() == rows * self.width;
        ensure!(is_whole, DamagedFile: "the file is damaged: its graph and metadata disagree");
        Ok(outputs)
    }
}

/// What was chosen to run the file.
#[derive(serde::Serialize)]
pub struct Choice {
    kernels: &'static str,
    device: String,
    cache_type: String,
    threads: usize,
    why_stock: Option<String>,
}

pub fn open(export: Export, asked: &Loading, adapters: Option<MmapMut>) -> Result<(Backend, Choice)> {
    let (metadata, path) = (&*export.metadata, export.path.display());
    let most = metadata.max_positions;
    ensure!(asked.context <= Some(most), "context must be from 2 to this model's {most} tokens");
    let runtime = ort::Runtime::load(asked.onnxruntime.as_deref())?;
    let threads = asked.threads.unwrap_or_else(|| machine::default_threads(metadata.hidden_size));
    let (device, native) = (asked.device.clone().unwrap_or(metadata.device.clone()), native_kernels(&export, asked));
    let is_gpu = device != "cpu";
    ensure!(
        is_gpu == (asked.kernels == "gpu") || asked.kernels == "auto",
        "{} kernels do not run on {device}",
        asked.kernels
    );
    ensure!(device == "cuda" || metadata.cache_type != "bfloat16", "{path}: bf16 needs CUDA; export it for the CPU");
    let (kernels, own_type, reason) = match &native {
        _ if is_gpu => ("gpu", "fp16", Some("they run on cpu only".into())),
        Ok(_) => ("native", metadata.native_cache_type.as_str(), None),
        Err(reason) => {
            ("stock", if metadata.cache_type == "float16" { "fp16" } else { "fp32" }, Some(reason.0.clone()))
        }
    };
    let cache_type = asked.cache_type.as_deref().unwrap_or(own_type).to_owned();
    if let Some(reason) = &reason {
        ensure!(asked.kernels != "native", "{path}: cannot run on the native kernels: {reason}");
        ensure!(!metadata.compact, "{path}: a compact file needs the native kernels, but {reason}");
        ensure!(adapters.is_none(), "{path}: adapters can run only on the native kernels, but {reason}");
        ensure!(
            cache_type == own_type,
            "on {kernels} kernels this file's cache is {own_type}; {cache_type} needs the native ones, but {reason}"
        );
    }
    let room = Room::new(metadata, asked, kernels, &device, &cache_type)?;
    let runner: Box<dyn Runner> = match &native {
        _ if is_gpu => Box::new(gpu::open(runtime, &export, &device, asked.cuda_graph, room)?),
        Ok(native) => Box::new(Native::new(runtime, native, &export, &cache_type, room, threads, adapters)?),
        Err(_) => Box::new(Stock::new(runtime, &export, room, threads)?),
    };
    let tower = metadata.vision.map(|_| Tower::new(runtime, &export, native.ok(), threads)).transpose()?;
    let (width, mut weights) = (metadata.output_size(), export.weights);
    let choice = Choice { kernels, device, cache_type, threads, why_stock: reason.filter(|_| !is_gpu) };
    Ok((Backend { runner, room, width, tower, check_weights: Box::new(move || weights.check_unchanged()) }, choice))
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
        kernels.instruction_set != "scalar"
            || asked.kernels == "native"
            || metadata.compact
            || !asked.adapters.is_empty(),
        "they are fast only on processors with AVX2, or with Arm's dot product"
    );
    Ok(kernels)
}
