//! The weights' file: whether it belongs to the graph, is whole, and stays so. `format/integrity.py` has the hashes.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::metadata::Metadata;
use crate::Result;

const MARK: &[u8] = b"qwen_onnx.samples=";
const HASH_BYTES: usize = 64;
const SAMPLES: usize = 1024;
const SAMPLE_BYTES: usize = 4096;
const QUICK_BYTES: usize = 1 << 24; // up to here, all of it is hashed

pub struct Weights {
    pub path: PathBuf,
    file: File,
    size: usize,
    written: Option<SystemTime>,
    hash: Option<(Vec<Range<usize>>, Vec<u8>)>, // of these parts; an old file has none
}

impl Weights {
    pub fn open(graph_path: &Path, metadata: &Metadata, graph: Range<usize>) -> Result<Self> {
        let name = Path::new(&metadata.data_file);
        let is_inside = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, DamagedFile: "{}: names a data file outside its folder; refused", graph_path.display());
        let path = if metadata.data_file.is_empty() { graph_path.into() } else { graph_path.with_file_name(name) };
        let shown = path.display().to_string();
        ensure!(path.is_file(), DamagedFile: "{shown}: missing; it holds the weights, so copy it beside the .onnx file");
        let failed = |cause| error!(Failed: "{shown}: {cause}");
        let file = File::open(&path).map_err(failed)?;
        let status = file.metadata().map_err(failed)?;
        let (size, id) = (status.len() as usize, metadata.data_id.as_bytes());
        let mut weights = Self { path, file, size, written: status.modified().ok(), hash: None };
        if metadata.data_file.is_empty() {
            if graph.end == metadata.graph_end && id.len() == 2 * HASH_BYTES {
                weights.expect(graph.clone(), &id[..HASH_BYTES], graph, &id[HASH_BYTES..]);
            }
        } else {
            let end = size.saturating_sub(id.len());
            ensure!(
                size == metadata.data_bytes && weights.read(end..size).map_err(failed)? == id,
                DamagedFile: "{shown}: cut short or from another export ({size} bytes of {}); copy both files again",
                metadata.data_bytes
            );
            let mark = end.saturating_sub(MARK.len() + HASH_BYTES);
            if let Some(sampled) = weights.read(mark..end).map_err(failed)?.strip_prefix(MARK) {
                weights.expect(0..end, id, 0..mark, sampled);
            }
        }
        ensure!(weights.look_right(), DamagedFile: "{shown}: damaged: the weights do not match their stored hash; copy it again");
        Ok(weights)
    }

    pub fn map(&self) -> Result<Mmap> {
        // SAFETY: `check_unchanged` comes before each use.
        unsafe { Mmap::map(&self.file) }.map_err(|cause| error!(OutOfMemory: "{}: {cause}", self.path.display()))
    }

    /// Mapped weights that are overwritten in place would give garbage, or a bus error.
    pub fn check_unchanged(&mut self) -> Result<()> {
        let Ok(status) = self.file.metadata() else { return Ok(()) };
        let written = status.modified().ok();
        ensure!(
            status.len() as usize == self.size && (written == self.written || self.hash.is_some() && self.look_right()),
            DamagedFile: "{}: overwritten while the model was loaded; load it again",
            self.path.display()
        );
        self.written = written;
        Ok(())
    }

    /// For the first single files, which store no id. Its first half is the hash of the whole graph.
    pub fn have_id(&self, id: &str, graph: Range<usize>) -> bool {
        self.read(graph).is_ok_and(|bytes| id.starts_with(&format!("{:x}", Sha256::digest(bytes))))
    }

    fn expect(&mut self, whole: Range<usize>, whole_hash: &[u8], sampled: Range<usize>, sampled_hash: &[u8]) {
        let room = sampled.len().saturating_sub(SAMPLE_BYTES);
        let starts = (0..SAMPLES).map(|index| sampled.start + room * index / (SAMPLES - 1));
        let samples = starts.map(|start| start..sampled.end.min(start + SAMPLE_BYTES)).collect();
        let quick = whole.end <= QUICK_BYTES;
        self.hash = Some(if quick { (vec![whole], whole_hash.into()) } else { (samples, sampled_hash.into()) });
    }

    fn look_right(&self) -> bool {
        let Some((parts, expected)) = &self.hash else { return true };
        let mut digest = Sha256::new();
        parts.iter().all(|part| self.read(part.clone()).map(|bytes| digest.update(bytes)).is_ok())
            && format!("{:x}", digest.finalize()).as_bytes() == expected
    }

    fn read(&self, part: Range<usize>) -> std::io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (&self.file, vec![0; part.len()]);
        file.seek(SeekFrom::Start(part.start as u64))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    }
}
