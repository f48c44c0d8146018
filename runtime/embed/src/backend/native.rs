//! The native graph, over the mapped weights and a pool of pages. `docs/reference/file.md` has its inputs.

use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::Arc;

use image::RgbImage;
use libloading::Library;
use memmap2::{Mmap, MmapMut};

use super::ort::{BYTE, FLOAT, INT, LONG, Runtime, Session, Settings, View};
use super::room::untouched;
use super::sight::Sight;
use super::{Output, Room, Runner, Shortlist, Span, machine};
use crate::Result;
use crate::file::metadata::Metadata;
use crate::file::one_node::as_one_node;
use crate::file::{Export, carried_graph};

const FILE_NAME: &str = if cfg!(windows) { "qwen_kernels.dll" } else { "libqwen_kernels.so" };
const OUTPUTS: [&CStr; 4] = [c"logits", c"shortlist_ids", c"shortlist_logits", c"shortlist_bound"];

pub struct Kernels {
    library: ManuallyDrop<Library>, // its threads and operators outlive any session
    path: PathBuf,
    pub instruction_set: String,
}

impl Kernels {
    pub fn load() -> Result<Self> {
        let path = std::env::var_os("QWEN_ONNX_LIBRARY").map_or(machine::own_folder().join(FILE_NAME), PathBuf::from);
        let failed = |cause| error!(Failed: "{} does not load ({cause})", path.display());
        // SAFETY: it is our own library.
        let library = ManuallyDrop::new(unsafe { Library::new(&path) }.map_err(failed)?);
        let fastest = unsafe { library.get::<extern "C" fn(usize) -> *const c_char>(b"QwenInstructionSet") };
        let fastest = unsafe { CStr::from_ptr(fastest.map_err(failed)?(0)) }.to_string_lossy().into();
        Ok(Self { library, path, instruction_set: std::env::var("QWEN_ONNX_INSTRUCTION_SET").unwrap_or(fastest) })
    }

    pub fn register(&self, settings: &Settings) -> Result<()> {
        settings.set("qwen_onnx.instruction_set", &self.instruction_set)?;
        settings.set("qwen_onnx.weights_are_mapped", "1")?;
        settings.add_operators(&self.path)
    }

    /// To a height and a width.
    pub fn resize(&self, image: &RgbImage, size: [usize; 2]) -> Result<Vec<u8>> {
        type Resize = extern "C" fn(*const u8, &[usize; 2], *mut u8, &[usize; 2]) -> bool;
        let resize = unsafe { self.library.get::<Resize>(b"QwenResize") };
        let resize = resize.map_err(|_| error!(Failed: "{} is older than this library", self.path.display()))?;
        let (own, mut pixels) = ([image.height() as usize, image.width() as usize], vec![0; 3 * size[0] * size[1]]);
        ensure!(resize(image.as_ptr(), &own, pixels.as_mut_ptr(), &size), OutOfMemory: "no memory to resize an image");
        Ok(pixels)
    }
}

pub struct Native {
    session: Session, // first, so that it is freed before the memory that it reads
    metadata: Arc<Metadata>,
    room: Room,
    weights: Mmap,
    cache: MmapMut,
    states: MmapMut,
    adapters: Option<MmapMut>,
}

impl Native {
    pub fn new(
        runtime: &'static Runtime,
        kernels: &Kernels,
        export: &Export,
        cache_type: &str,
        room: Room,
        threads: usize,
        adapters: Option<MmapMut>,
    ) -> Result<Self> {
        let (metadata, path) = (export.metadata.clone(), export.path.display());
        let graph =
            carried_graph(&metadata.native_graph).ok().and_then(|graph| as_one_node(&graph, adapters.is_some()));
        let graph = graph.ok_or_else(|| error!(DamagedFile: "{path}: its native graph is damaged; copy it again"))?;
        let settings = runtime.settings(1)?; // the kernels have threads of their own
        settings.set("qwen_onnx.threads", &threads.to_string())?;
        settings.set("qwen_onnx.cache_type", cache_type)?;
        settings.leave_graph_as_it_is()?;
        kernels.register(&settings)?;
        let (session, weights) = (settings.open(&graph)?, export.weights.map()?);
        let (cache, states) = (untouched(room.pages * room.page_bytes)?, room.state_pool(&metadata)?);
        #[cfg(target_os = "linux")]
        for pool in [&cache, &states] {
            pool.advise(memmap2::Advice::HugePage).ok();
        }
        let mut native = Self { session, metadata, room, weights, cache, states, adapters };
        // The operators repack their weights in their first call.
        native.forward(&[Span { tokens: vec![0], rows: 1, pages: vec![0], states: [0, 1], ..Span::default() }])?;
        Ok(native)
    }
}

impl Runner for Native {
    fn forward(&mut self, spans: &[Span]) -> Result<Vec<Output>> {
        let (mut ids, mut places, mut table, mut states, mut adapted) = (vec![], vec![], vec![], vec![], vec![]);
        for span in spans {
            places.push([span.start, span.tokens.len(), span.rows, table.len()].map(|n| n as i32));
            states.push(span.states.map(|n| n as i32));
            adapted.push([span.tokens.len() as i64, span.rows as i64, span.adapter.map_or(-1, |offset| offset as i64)]);
            ids.extend(span.tokens.iter().map(|&id| i64::from(id)));
            table.extend_from_slice(&span.pages);
        }
        let sight = Sight::of(spans);
        let mut inputs = vec![
            View::of(c"weights", BYTE, &[self.weights.len()], &self.weights),
            View::of(c"input_ids", LONG, &[ids.len()], &ids),
            View::of(c"spans", INT, &[spans.len(), 4], &places),
            View::of(c"page_table", INT, &[table.len()], &table),
            View::written(c"cache", BYTE, &[self.room.pages, self.room.page_bytes], &mut self.cache),
        ];
        inputs.extend(sight.inputs());
        if let floats @ 1.. = self.metadata.state_floats() {
            inputs.push(View::of(c"state_table", INT, &[spans.len(), 2], &states));
            inputs.push(View::written(c"states", FLOAT, &[1 + self.room.states, floats], &mut self.states));
        }
        if let Some(pool) = &self.adapters {
            inputs.push(View::of(c"adapters", BYTE, &[pool.len()], pool));
            inputs.push(View::of(c"adapter_spans", LONG, &[spans.len(), 3], &adapted));
        }
        let wanted = if self.metadata.task == "generate" { &OUTPUTS[..] } else { &OUTPUTS[..1] };
        let (mut results, mut shortlists) = (self.session.run(&inputs, &[], wanted)?, Vec::new());
        if let [_, ids, logits, bounds] = &results[..] {
            let mut pairs = ids.iter().map(|id| id.to_bits()).zip(logits.iter().copied());
            let list = |&bound| Shortlist { best: pairs.by_ref().take(ids.len() / bounds.len()).collect(), bound };
            shortlists = bounds.iter().map(list).collect();
        }
        Ok(vec![Output { logits: Box::new(results.swap_remove(0)), shortlists }])
    }

    fn copy_page(&mut self, source: usize, target: usize) -> Result<()> {
        let size = self.room.page_bytes;
        self.cache.copy_within(source * size..(source + 1) * size, target * size);
        Ok(())
    }
}
