//! The entries of `docs/reference/file.md` that this library reads.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::protobuf::Message;
use crate::Result;
use crate::text::calls::CallStyle;
use crate::text::json::Object;

const FORMAT_VERSION: usize = 5;
const ENTRIES: u64 = 14; // of ModelProto
const LARGEST_SIZE: usize = 1 << 16; // of anything that is multiplied to size the cache

#[derive(Default)]
pub struct Metadata {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub recurrent_layers: Vec<usize>,
    pub conv_shape: Vec<usize>,
    pub recurrent_shape: Vec<usize>,

    pub task: String,
    pub precision: String,
    pub device: String,
    pub graph: String,
    pub cache_type: String,
    pub data_file: String,
    pub data_bytes: usize,
    pub data_id: String,
    pub graph_end: usize,
    pub native_graph: String,
    pub native_cache_type: String,
    pub stock_only: String,
    pub compact: bool,
    pub vision: Option<Vision>,
    pub tower_graph: String,
    pub native_tower_graph: String,
    pub gpu_graph: String,
    pub gpu_copy_graph: String,
    pub gpu_settings: GpuSettings,
    pub gpu_probe: GpuProbe,

    pub tokenizer: String,
    pub sampled_ids: usize,
    pub bos_ids: Vec<u32>,
    pub stop_ids: Vec<u32>,
    pub turn_end_ids: Option<Vec<u32>>,
    pub sampling: Object,
    pub special_tokens: Object,
    pub chat_template: String,
    pub tool_chat_template: String,
    pub style: Option<Style>,

    pub pooling: String,
    pub dimensions: usize,
    pub activation: String,
    pub prompts: Object,
    pub default_prompt: String,
    pub end_ids: Vec<u32>,
    pub separator_ids: Vec<u32>,
    pub truncation_side: String,
    pub input_format: String,
    pub input_template: String,
    pub input_variables: Object,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Vision {
    pub pad_id: u32,
    pub token_side: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
}

/// `format/gpu.py` explains this and the next.
#[derive(Default, Deserialize)]
pub struct GpuSettings {
    pub heads: usize,
    pub frequencies: Vec<f32>,
    pub amplitude: f32,
    pub axes: Vec<usize>,
    pub image_width: usize,
    pub experts: bool,
    pub experts_have_zeros: bool,
}

#[derive(Default, Deserialize)]
pub struct GpuProbe {
    pub start: Vec<u32>,
    pub endings: [Vec<u32>; 2],
    pub columns: [Vec<Vec<usize>>; 3],
    pub values: [Vec<Vec<f32>>; 3],
    pub spread: f32,
    pub limit: f32,
}

/// What the exporter found out about the chat template.
#[derive(Deserialize)]
pub struct Style {
    pub takes_tools: bool,
    pub calls: CallStyle,
    pub call_forms: [Option<CallForm>; 2], // without tools, and with them; none if it shows no past calls
}

#[derive(Clone, Copy, Deserialize)]
pub struct CallForm {
    pub arguments_as_text: bool,
    pub with_content: bool,
    pub several: bool,
    pub any_arguments: bool,
    pub any_id: bool,
}

struct Entries<'a>(HashMap<&'a str, &'a str>);

impl Entries<'_> {
    fn text(&self, key: &str, default: &str) -> String {
        self.0.get(key).unwrap_or(&default).to_string()
    }

    fn json<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        let Some(text) = self.0.get(key).filter(|text| **text != "{}") else { return Ok(T::default()) };
        serde_json::from_str(text)
            .map_err(|_| error!(DamagedFile: "damaged: its {key} cannot be read; copy or export it again"))
    }
}

impl Metadata {
    pub fn read(model: &Message) -> Result<Self> {
        let pairs =
            model.all(ENTRIES).map(|entry| Message::parse(entry).and_then(|pair| pair.text(1).zip(pair.text(2))));
        let pairs: Vec<_> =
            pairs.collect::<Option<_>>().ok_or_else(|| error!(DamagedFile: "damaged metadata; copy it again"))?;
        let ours = pairs.into_iter().filter_map(|(key, value)| Some((key.strip_prefix("qwen_onnx.")?, value)));
        let entries = Entries(ours.collect());
        let version: usize = entries.json("format_version")?;
        ensure!(version > 0, "an ONNX file not written by export-onnx (no qwen_onnx.format_version in its metadata)");
        ensure!(
            version <= FORMAT_VERSION,
            "format version {version} is newer than this library's {FORMAT_VERSION}; upgrade it"
        );
        macro_rules! fields {
            ($($json:ident)*; $($text:ident = $default:literal)*) => {
                Self {
                    $($json: entries.json(stringify!($json))?,)*
                    $($text: entries.text(stringify!($text), $default),)*
                }
            };
        }
        let metadata = fields! {
            layers kv_heads head_dim vocab_size hidden_size max_positions recurrent_layers conv_shape recurrent_shape
            data_bytes graph_end compact sampled_ids bos_ids stop_ids turn_end_ids sampling special_tokens style
            dimensions prompts end_ids separator_ids input_variables vision gpu_settings gpu_probe;
            task="generate" precision="fp32" device="cpu" graph="fused" cache_type="float32" data_file="" data_id=""
            native_graph="" native_cache_type="fp16" stock_only="" tokenizer="" chat_template="" tool_chat_template=""
            pooling="last" activation="sigmoid" default_prompt="" truncation_side="right" input_format=""
            input_template="" tower_graph="" native_tower_graph="" gpu_graph="" gpu_copy_graph=""
        };
        ensure!(metadata.has_possible_sizes(), DamagedFile: "damaged: its metadata has an impossible size; copy or export it again");
        Ok(metadata)
    }

    fn has_possible_sizes(&self) -> bool {
        let sizes = [self.layers, self.kv_heads, self.head_dim, self.vision.map_or(1, |vision| vision.token_side)];
        sizes.iter().chain(&self.conv_shape).chain(&self.recurrent_shape).all(|size| (1..LARGEST_SIZE).contains(size))
            && self.conv_shape.len() <= 2
            && self.recurrent_shape.len() <= 3
            && self.attention_layers() > 0
            && self.recurrent_layers.len() < self.layers
            && [self.max_positions, self.output_size()].iter().all(|&size| (1..=i32::MAX as usize).contains(&size))
            && self.sampled_ids <= self.vocab_size
    }

    /// Ids from here on have no text.
    pub fn sampled(&self) -> usize {
        if self.sampled_ids > 0 { self.sampled_ids } else { self.vocab_size }
    }

    pub fn output_size(&self) -> usize {
        match self.task.as_str() {
            "embed" => self.hidden_size,
            "rerank" => 1,
            _ => self.vocab_size,
        }
    }

    pub fn attention_layers(&self) -> usize {
        (0..self.layers).filter(|layer| !self.recurrent_layers.contains(layer)).count()
    }

    /// Of one sequence.
    pub fn state_floats(&self) -> usize {
        let floats = self.conv_shape.iter().product::<usize>() + self.recurrent_shape.iter().product::<usize>();
        floats.saturating_mul(self.recurrent_layers.len())
    }
}
