//! An export on disk, checked before ONNX Runtime sees it.

pub mod adapters;
pub mod metadata;
pub mod one_node;
pub mod protobuf;
pub mod weights;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use memmap2::Mmap;

use crate::{Error, Result};
use metadata::Metadata;
use protobuf::Message;
use weights::Weights;

const GRAPH: u64 = 7; // of ModelProto

pub struct Export {
    pub path: PathBuf,
    pub metadata: Arc<Metadata>,
    pub weights: Weights,
    pub graph: Range<usize>,
}

impl Export {
    pub fn open(given: &Path) -> Result<Self> {
        let path = find_graph(given)?;
        let named = |cause: Error| cause.about(path.display());
        ensure!(path.is_file(), "{}: no such file; give the .onnx file that export-onnx wrote", path.display());
        // SAFETY: it is read only while the model loads.
        let bytes = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let bytes = bytes.map_err(|cause| named(error!(Failed: "{cause}")))?;
        let model = Message::parse(&bytes).ok_or_else(|| named(describe(&bytes)))?;
        let graph = model.first(GRAPH).ok_or_else(|| named(describe(&bytes)))?;
        let start = graph.as_ptr().addr() - bytes.as_ptr().addr();
        let graph = start..start + graph.len();
        let metadata = Arc::new(Metadata::read(&model).map_err(named)?);
        let weights = Weights::open(&path, &metadata, graph.clone())?;
        Ok(Self { path, metadata, weights, graph })
    }
}

/// The path itself or, for a folder written with --layout hub, the graph in it.
fn find_graph(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let config = std::fs::read(path.join("genai_config.json")).unwrap_or_default();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
    match config["model"]["decoder"]["filename"].as_str().and_then(|name| Path::new(name).file_name()) {
        Some(name) => Ok(path.join("onnx").join(name)),
        None => bail!("{}: a folder; give the .onnx file that export-onnx wrote", path.display()),
    }
}

/// From an entry of the metadata.
pub fn carried_graph(entry: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(entry).map_err(|_| error!(DamagedFile: "a graph in this file is damaged; copy it again"))
}

fn describe(bytes: &[u8]) -> Error {
    if bytes.starts_with(b"version https://git-lfs") {
        error!(DamagedFile: "a Git LFS pointer, and not the file itself; run git lfs pull")
    } else if bytes.starts_with(adapters::MARK) {
        error!("an adapter, and not a model; give the export that it was made for")
    } else if bytes.starts_with(b"GGUF") {
        error!("a model in llama.cpp's GGUF format; run export-onnx on it")
    } else {
        error!(DamagedFile: "not an ONNX file, or cut short; copy or export it again")
    }
}
