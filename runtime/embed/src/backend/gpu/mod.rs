//! The file's step for GPUs, as Python's `runners/gpu` runs it. `docs/internals/gpu.md` has the reasons.

mod feeds;
mod probes;

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, LazyLock};

use bytemuck::cast_slice_mut;
use memmap2::Mmap;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::ort::device::{Buffer, Device};
use super::ort::{Element, FLOAT, HALF, INT, LONG, Runtime, Session, View};
use super::room::untouched;
use super::{Output, Room, Runner, Span};
use crate::Result;
use crate::file::metadata::Metadata;
use crate::file::{Export, carried_graph};
use feeds::{Feed, Packer};

const CUDA_OPTIONS: [[&CStr; 2]; 1] = [[c"use_tf32", c"0"]];
const WEBGPU_OPTIONS: [[&CStr; 2]; 4] = [
    [c"forceCpuNodeNames", c"host.longest_span\nhost.reach\nhost.join\nhost.narrow"],
    [c"enableInt64", c"1"],
    [c"preserveDevice", c"1"],
    [c"enableRobustness", c"1"],
];

pub fn open(runtime: &'static Runtime, export: &Export, device: &str, captures: bool, room: Room) -> Result<OnThread> {
    let (metadata, path) = (&export.metadata, export.path.display());
    ensure!(!metadata.gpu_graph.is_empty(), "{path}: has no graph for a GPU; export it again, not compact or portable");
    let gpu = on_gpu_thread(|| Gpu::new(runtime, export, device, captures, room));
    let mut runner = OnThread(Some(gpu.map_err(|cause| cause.about(&path))?));
    probes::check(&mut runner, metadata, room).map(|()| runner).map_err(|cause| cause.about(&path))
}

/// On CUDA, a captured graph belongs to its thread. WebGPU crashes if one thread frees a buffer while another works.
fn on_gpu_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static THREAD: LazyLock<ThreadPool> =
        LazyLock::new(|| ThreadPoolBuilder::new().num_threads(1).stack_size(8 << 20).build().expect("a thread"));
    // A thread of the host's own rayon pool would take other jobs while it waits, and it holds the engine's lock.
    std::thread::scope(|scope| scope.spawn(|| THREAD.install(work)).join().expect("it does not panic"))
}

pub struct OnThread(Option<Gpu>);

impl Runner for OnThread {
    fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>> {
        let logits = on_gpu_thread(|| self.0.as_mut().expect("it is open").forward(spans))?;
        Ok(vec![Output { logits: Box::new(logits), shortlists: Vec::new() }])
    }

    fn copy_page(&mut self, source: usize, target: usize) -> Result<()> {
        on_gpu_thread(|| self.0.as_mut().expect("it is open").copy_page(source, target))
    }
}

impl Drop for OnThread {
    fn drop(&mut self) {
        on_gpu_thread(|| drop(self.0.take()));
    }
}

/// The device's buffers for steps of one shape.
struct Step {
    number: usize,
    inputs: Vec<Buffer>,
    sent: Vec<Feed>, // most stay the same from token to token
    logits: Buffer,
}

struct Gpu {
    session: Session, // first, so that it is freed before the memory that it reads
    copier: Session,
    _weights: Mmap,
    device: Device,
    metadata: Arc<Metadata>,
    packer: Packer,
    captures: bool,
    pools: Vec<(Element, [CString; 2], Buffer)>, // each with its name as an input, and as an output
    decoding: HashMap<Vec<usize>, Step>,         // by the shape of the page table
    steps: usize,
}

impl Gpu {
    fn new(runtime: &'static Runtime, export: &Export, name: &str, captures: bool, room: Room) -> Result<Self> {
        let (metadata, weights, is_cuda) = (export.metadata.clone(), export.weights.map()?, name == "cuda");
        let (provider, options, capture_option) = match is_cuda {
            true => (c"CUDAExecutionProvider", &CUDA_OPTIONS[..], c"enable_cuda_graph"),
            false => (c"WebGpuExecutionProvider", &WEBGPU_OPTIONS[..], c"enableGraphCapture"),
        };
        let (device, settings) = (Device::find(runtime, name, provider)?, runtime.settings(1)?);
        unsafe { settings.lend_data_file("weights", &weights) }?;
        settings.set("session.use_external_initializer_file_buffers_directly", "1")?;
        let with_capture = [options, &[[capture_option, if captures { c"1" } else { c"0" }]]].concat();
        let session = device.open(settings, &with_capture, &carried_graph(&metadata.gpu_graph)?)?;
        let copier = device.open(runtime.settings(1)?, options, &carried_graph(&metadata.gpu_copy_graph)?)?;
        let (packer, mut pools) = (Packer::new(&metadata, is_cuda, room), Vec::new());
        let pages = vec![packer.spare_page + 1, room.page_tokens, metadata.kv_heads, metadata.head_dim];
        let states = |shape: &[usize]| [&[packer.spare_state + 1], shape].concat();
        for layer in 0..metadata.layers {
            let kinds = match (metadata.recurrent_layers.contains(&layer), &metadata.recurrent_shape[..]) {
                (true, &[heads, keys, values]) => [
                    ("conv", FLOAT, states(&metadata.conv_shape)),
                    ("recurrent", FLOAT, states(&[heads, values, keys])),
                ],
                _ => [("keys", HALF, pages.clone()), ("values", HALF, pages.clone())],
            };
            for (kind, element, shape) in kinds {
                // New memory may hold anything, and a NaN spoils even what is masked.
                let zeros = untouched(shape.iter().product::<usize>() * if element == HALF { 2 } else { 4 })?;
                let buffer = device.buffer(element, &shape)?;
                device.upload(&View::of(c"", element, &shape, &zeros), &buffer)?;
                let names = ["", ".written"].map(|end| CString::new(format!("{kind}.{layer}{end}")).expect("no NUL"));
                pools.push((element, names, buffer));
            }
        }
        // WebGPU routes on the host, so a replay would take the first step's experts.
        let captures = captures && (is_cuda || !metadata.gpu_settings.experts);
        let decoding = HashMap::new();
        Ok(Self { session, copier, _weights: weights, device, metadata, packer, captures, pools, decoding, steps: 0 })
    }

    fn forward(&mut self, spans: &[Span]) -> Result<Vec<f32>> {
        let is_decoding = spans.iter().all(|span| span.tokens.len() == 1 && span.rows == 1);
        let feeds = self.packer.feeds(&self.metadata.gpu_settings, spans, is_decoding);
        let (table, shape) = (feeds[0].shape.clone(), [feeds[1].shape[0], self.metadata.output_size()]);
        let kept = if is_decoding { self.decoding.remove(&table) } else { None };
        let mut step = kept.map_or_else(|| self.new_step(&feeds, &shape), Ok)?;
        for (index, feed) in feeds.iter().enumerate().filter(|(index, feed)| step.sent.get(*index) != Some(feed)) {
            self.device.upload(&View::of(c"", feed.element, &feed.shape, &feed.bytes), &step.inputs[index])?;
        }
        let pools = |side: usize| self.pools.iter().map(move |(_, names, buffer)| (names[side].as_c_str(), buffer));
        let inputs = feeds.iter().map(|feed| feed.name).zip(&step.inputs).chain(pools(0)).collect();
        let outputs = pools(1).chain([(c"logits", &step.logits)]).collect();
        self.session.run_on_device([inputs, outputs], (is_decoding && self.captures).then_some(step.number))?;
        step.sent = feeds;
        let mut logits = vec![0.0; shape[0] * shape[1]];
        self.device.download(&step.logits, &View::written(c"", FLOAT, &shape, cast_slice_mut(&mut logits)))?;
        self.decoding.extend(is_decoding.then_some((table, step)));
        logits.truncate(spans.iter().map(|span| span.rows * shape[1]).sum());
        Ok(logits)
    }

    fn new_step(&mut self, feeds: &[Feed], shape: &[usize]) -> Result<Step> {
        let inputs = feeds.iter().map(|feed| self.device.buffer(feed.element, &feed.shape)).collect::<Result<_>>()?;
        self.steps += 1;
        Ok(Step { number: self.steps, inputs, sent: Vec::new(), logits: self.device.buffer(FLOAT, shape)? })
    }

    fn copy_page(&mut self, source: usize, target: usize) -> Result<()> {
        let (from, to) = (self.device.buffer(INT, &[1])?, self.device.buffer(LONG, &[1, 1])?);
        self.device.upload(&View::of(c"", INT, &[1], &[source as i32]), &from)?;
        self.device.upload(&View::of(c"", LONG, &[1, 1], &[target as i64]), &to)?;
        self.pools.iter().filter(|(element, ..)| *element == HALF).try_for_each(|(.., pool)| {
            let inputs = vec![(c"source", &from), (c"target", &to), (c"pool", pool)];
            self.copier.run_on_device([inputs, vec![(c"pool.written", pool)]], None)
        })
    }
}
