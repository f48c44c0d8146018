//! The native graph, over the mapped weights and a pool of pages. `docs/reference/file.md` has its inputs.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use libloading::Library;
use memmap2::{Mmap, MmapMut};

use super::ort::{BYTE, FLOAT, INT, LONG, Runtime, Session, View};
use super::{Output, Room, Runner, Shortlist, Span, machine, page_bytes, state_pool, untouched};
use crate::Result;
use crate::file::Export;
use crate::file::metadata::Metadata;
use crate::file::one_node::as_one_node;

const FILE_NAME: &str = if cfg!(windows) { "qwen_kernels.dll" } else { "libqwen_kernels.so" };
const OUTPUTS: [&CStr; 4] = [c"logits", c"shortlist_ids", c"shortlist_logits", c"shortlist_bound"];

pub struct Kernels {
    path: PathBuf,
    pub instruction_set: String,
}

impl Kernels {
    pub fn load() -> Result<Self> {
        let path = std::env::var_os("QWEN_ONNX_LIBRARY").map_or(machine::own_folder().join(FILE_NAME), PathBuf::from);
        let failed = |cause| error!("{} does not load ({cause})", path.display());
        // SAFETY: it is our own library. It stays loaded, since its threads and operators outlive any session.
        let library = std::mem::ManuallyDrop::new(unsafe { Library::new(&path) }.map_err(failed)?);
        let fastest = unsafe { library.get::<extern "C" fn(usize) -> *const c_char>(b"QwenInstructionSet") };
        let fastest = unsafe { CStr::from_ptr(fastest.map_err(failed)?(0)) }.to_string_lossy().into();
        Ok(Self { path, instruction_set: std::env::var("QWEN_ONNX_INSTRUCTION_SET").unwrap_or(fastest) })
    }
}

pub struct Native {
    session: Session, // first, so that it is freed before the memory that it reads
    metadata: Arc<Metadata>,
    weights: Mmap,
    cache: MmapMut,
    pages: usize,
    states: MmapMut,
}

impl Native {
    pub fn new(
        runtime: &'static Runtime,
        kernels: &Kernels,
        export: &Export,
        cache_type: &str,
        room: Room,
        threads: usize,
    ) -> Result<Self> {
        let metadata = export.metadata.clone();
        let graph = BASE64_STANDARD.decode(&metadata.native_graph).ok().and_then(|graph| as_one_node(&graph));
        let graph =
            graph.ok_or_else(|| error!("{}: its native graph is damaged; copy it again", export.path.display()))?;
        let settings = runtime.settings(1)?; // the kernels have threads of their own
        settings.set("qwen_onnx.threads", &threads.to_string())?;
        settings.set("qwen_onnx.cache_type", cache_type)?;
        settings.set("qwen_onnx.instruction_set", &kernels.instruction_set)?;
        settings.set("qwen_onnx.weights_are_mapped", "1")?;
        let mut native = Self {
            session: settings.open_native(&graph, &kernels.path)?,
            weights: export.weights.map()?,
            cache: untouched(room.pages * page_bytes(&metadata, cache_type))?,
            pages: room.pages,
            states: state_pool(&metadata, room)?,
            metadata,
        };
        #[cfg(target_os = "linux")]
        for pool in [&native.cache, &native.states] {
            pool.advise(memmap2::Advice::HugePage).ok();
        }
        // The operators repack their weights in their first call.
        native.forward(&Span { slot: 0, start: 0, tokens: &[0], rows: 1, pages: &[0], states: [0, 1] })?;
        Ok(native)
    }
}

impl Runner for Native {
    fn forward(&mut self, span: &Span) -> Result<Output> {
        let ids: Vec<i64> = span.tokens.iter().map(|&id| id.into()).collect();
        let (place, states) = ([span.start, ids.len(), span.rows, 0].map(|n| n as i32), span.states.map(|n| n as i32));
        let mut inputs = vec![
            View::of(c"weights", BYTE, &[self.weights.len()], &self.weights),
            View::of(c"input_ids", LONG, &[ids.len()], &ids),
            View::of(c"spans", INT, &[1, 4], &place),
            View::of(c"page_table", INT, &[span.pages.len()], span.pages),
            View::written(c"cache", BYTE, &[self.pages, self.cache.len() / self.pages], &mut self.cache),
        ];
        if let floats @ 1.. = self.metadata.state_floats() {
            inputs.push(View::of(c"state_table", INT, &[1, 2], &states));
            inputs.push(View::written(c"states", FLOAT, &[self.states.len() / 4 / floats, floats], &mut self.states));
        }
        let wanted = if self.metadata.task == "generate" && span.rows == 1 { &OUTPUTS[..] } else { &OUTPUTS[..1] };
        let mut results = self.session.run(&inputs, &[], wanted)?;
        let shortlist = match &mut results[1..] {
            [ids, logits, bound] => Some(Shortlist {
                best: ids.elements().iter().copied().zip(logits.elements().iter().copied()).collect(),
                bound: bound.elements()[0],
            }),
            _ => None,
        };
        Ok(Output { logits: results.swap_remove(0), shortlist })
    }
}
