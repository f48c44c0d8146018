//! A model's adapters, in one pool of bytes. Each file has a mark, a line of JSON, and what the kernels read.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use memmap2::MmapMut;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Export;
use crate::Result;

pub const MARK: &[u8] = b"qwen-onnx adapter\n";
const VERSION: u64 = 1;
const ALIGNMENT: usize = 64;

/// The pool, if there are any, and where each begins in it.
pub fn read(files: &HashMap<String, String>, export: &Export) -> Result<(Option<MmapMut>, HashMap<String, usize>)> {
    let (mut bodies, mut offsets) = (Vec::new(), HashMap::new());
    for (name, path) in files {
        bodies.resize(bodies.len().next_multiple_of(ALIGNMENT), 0);
        offsets.insert(name.clone(), bodies.len());
        append_body(path.as_ref(), export, &mut bodies).map_err(|cause| cause.about(path))?;
    }
    let mut pool = MmapMut::map_anon(bodies.len()).map_err(|_| error!(OutOfMemory: "no memory for the adapters"))?;
    pool.copy_from_slice(&bodies);
    Ok(((!files.is_empty()).then_some(pool), offsets))
}

fn append_body(path: &Path, export: &Export, bodies: &mut Vec<u8>) -> Result<()> {
    let task = &export.metadata.task;
    ensure!(task == "generate", "adapters is for models that generate, and this one was made to {task}");
    let mut file = BufReader::new(File::open(path).map_err(|cause| error!("{cause}"))?);
    let (mut mark, mut line, start) = ([0; MARK.len()], String::new(), bodies.len());
    ensure!(
        file.read_exact(&mut mark).is_ok() && mark == MARK,
        "not a converted adapter; make one with export-onnx ADAPTER out.adapter --for MODEL.onnx"
    );
    let header: Value = file.read_line(&mut line).ok().and_then(|_| line.parse().ok()).unwrap_or_default();
    let version = header["format_version"].as_u64().unwrap_or(0);
    ensure!(version <= VERSION, "format version {version} is newer than this library's {VERSION}; upgrade it");
    let is_whole =
        file.read_to_end(bodies).is_ok() && header["digest"] == format!("{:x}", Sha256::digest(&bodies[start..]));
    ensure!(is_whole, DamagedFile: "damaged or cut short; copy or convert it again");
    let (base, own, model) = (header["base"].as_str().unwrap_or("?"), &export.metadata.data_id, export.path.display());
    let is_for_it = base == own || own.is_empty() && export.weights.have_id(base, export.graph.clone());
    ensure!(is_for_it, "was made for another export; convert it again with --for {model}");
    Ok(())
}
