//! Images: the vision tower, and what a step is told of them. `docs/reference/file.md` has the inputs.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::native::Kernels;
use super::ort::{BYTE, FLOAT, LONG, Runtime, Session, View};
use super::{Row, Span};
use crate::Result;
use crate::error::catching;
use crate::file::metadata::Metadata;
use crate::file::{Export, carried_graph};
use crate::text::pictures::Picture;

/// One of a sequence's. The tower looks at it only if the cache lacks it.
pub struct Image {
    pub start: usize,
    pub picture: Picture,
    pub rows: OnceLock<Result<Vec<f32>>>,
}

impl Image {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.picture.tokens()
    }
}

/// For the tokens of a step, end to end.
#[derive(Default)]
pub struct Sight {
    pub offsets: Vec<[i64; 3]>, // each one's time, row and column, less its place in the cache
    pub places: Vec<i64>,       // which are of images
    pub rows: Vec<f32>,         // theirs
}

impl Sight {
    pub fn of(spans: &[Span]) -> Self {
        let mut sight = Self::default();
        for (span, position) in
            spans.iter().flat_map(|span| (span.start..).take(span.tokens.len()).map(move |n| (span, n)))
        {
            let mut offset = [0; 3];
            for image in span.images.iter().take_while(|image| image.start <= position) {
                let ([height, width], own, count) =
                    (image.picture.size, position - image.start, image.picture.tokens());
                // Text goes on after the image's longer side, and not after all of its tokens.
                let place = if own < count { [0, own / width, own % width] } else { [height.max(width); 3] };
                offset = [0, 1, 2].map(|axis| offset[axis] + place[axis] as i64 - own.min(count) as i64);
                if let Some(Ok(rows)) = image.rows.get().filter(|_| own < count) {
                    sight.places.push(sight.offsets.len() as i64);
                    sight.rows.extend(rows.chunks(rows.len() / count).nth(own).expect("one for each token"));
                }
            }
            sight.offsets.push(offset);
        }
        sight
    }

    /// An input that is left out keeps its default.
    pub fn inputs(&self) -> impl Iterator<Item = View<'_>> {
        let (count, is_moved) = (self.places.len(), self.offsets.iter().any(|offset| *offset != [0; 3]));
        let offsets = is_moved.then(|| View::of(c"position_offsets", LONG, &[self.offsets.len(), 3], &self.offsets));
        let places = View::of(c"image_places", LONG, &[count], &self.places);
        let rows =
            self.rows.len().checked_div(count).map(|width| View::of(c"image_rows", FLOAT, &[count, width], &self.rows));
        offsets.into_iter().chain(rows.map(|rows| [rows, places]).into_iter().flatten())
    }
}

/// A session of its own, on the CPU, which is opened at the first image.
pub struct Tower {
    session: Option<Session>, // first, so that it is freed before the memory that it reads
    weights: Mmap,
    runtime: &'static Runtime,
    metadata: Arc<Metadata>,
    kernels: Option<Kernels>,
    threads: usize,
}

impl Tower {
    pub fn new(runtime: &'static Runtime, export: &Export, kernels: Option<Kernels>, threads: usize) -> Result<Self> {
        let (weights, metadata) = (export.weights.map()?, export.metadata.clone());
        let kernels = kernels.filter(|_| !metadata.native_tower_graph.is_empty());
        Ok(Self { session: None, weights, runtime, metadata, kernels, threads })
    }

    pub fn look(&mut self, picture: &Picture) -> Result<Vec<f32>> {
        catching(|| {
            let (side, [rows, columns]) = (picture.side, picture.size);
            let pixels = Kernels::load()?.resize(&picture.decode()?, [rows * side, columns * side])?;
            let session = self.session.take().map_or_else(|| self.open(), Ok)?;
            let mut inputs = vec![View::of(c"pixels", BYTE, &[rows, side, columns, side, 3], &pixels)];
            inputs.extend(
                self.kernels.as_ref().map(|_| View::of(c"weights", BYTE, &[self.weights.len()], &self.weights)),
            );
            let logits = &mut self.session.insert(session).run(&inputs, &[], &[c"image_rows"])?[0];
            Row { logits, shortlist: None }.check_finite().map(|()| logits.to_vec())
        })
    }

    fn open(&self) -> Result<Session> {
        let settings = self.runtime.settings(self.threads)?;
        settings.keep_no_scratch()?;
        settings.set("session.force_spinning_stop", "1")?;
        settings.set("session.disable_quant_qdq", "1")?;
        unsafe { settings.lend_data_file("weights", &self.weights) }?;
        self.kernels.iter().try_for_each(|kernels| kernels.register(&settings))?;
        let Metadata { native_tower_graph, tower_graph, .. } = &*self.metadata;
        settings.open(&carried_graph(if self.kernels.is_some() { native_tower_graph } else { tower_graph })?)
    }
}
