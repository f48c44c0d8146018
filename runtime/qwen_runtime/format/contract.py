"""What the exporter and every host agree on. docs/reference/file.md describes it for other languages."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, get_origin

FORMAT_VERSION = 5  # the highest. Each file takes the lowest that it can: see Metadata.format_version.
KEY_PREFIX = "qwen_onnx."
VERSION_KEY = KEY_PREFIX + "format_version"
HUB_CONFIG = "genai_config.json"  # marks a folder written with --layout hub, and names its graph
ADAPTER_MARK = b"qwen-onnx adapter\n"  # how a converted adapter begins

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
LOGITS_TO_KEEP = "num_logits_to_keep"
LOGITS = "logits"

# With --images, both graphs have these, each with a default that is right for text: docs/reference/file.md.
POSITION_OFFSETS, IMAGE_ROWS, IMAGE_PLACES = "position_offsets", "image_rows", "image_places"
PIXELS, TOWER_DATA = "pixels", "weights"  # the tower's input, and its name for the data file

# The native graph: docs/reference/file.md. It shares input_ids and logits with the stock one.
NATIVE_DOMAIN = "qwen_onnx"
WEIGHTS, SPANS, PAGE_TABLE, CACHE = "weights", "spans", "page_table", "cache"
STATE_TABLE, STATES = "state_table", "states"
SHORTLIST_IDS, SHORTLIST_LOGITS, SHORTLIST_BOUND = "shortlist_ids", "shortlist_logits", "shortlist_bound"
NATIVE_OUTPUTS = [LOGITS, SHORTLIST_IDS, SHORTLIST_LOGITS, SHORTLIST_BOUND]
HIDDEN, NEXT_HIDDEN = "hidden", "next_hidden"  # into an MTP head; out of it, and of the model that it follows
PAGE_TOKENS = 32
CACHE_TYPES = ("fp32", "fp16", "int8")


class Task(StrEnum):
    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


def past_names(layers: int, recurrent: Collection[int] = ()) -> list[str]:
    return [f"{'past' if n in recurrent else 'past_key_values'}.{n}.{part}" for n, part in _parts(layers, recurrent)]


def present_names(layers: int, recurrent: Collection[int] = ()) -> list[str]:
    return [f"present.{n}.{part}" for n, part in _parts(layers, recurrent)]


def _parts(layers: int, recurrent: Collection[int]) -> list[tuple[int, str]]:
    return [
        (n, part) for n in range(layers) for part in (("conv", "recurrent") if n in recurrent else ("key", "value"))
    ]


@dataclass(frozen=True)
class Metadata:
    """One metadata entry per field: strings as they are, all else as JSON."""

    layers: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    hidden_size: int = 0
    task: Task = Task.GENERATE
    pooling: str = "last"  # or mean
    prompts: dict[str, str] = field(default_factory=dict)  # an embedder's by name, or the parts of a reranker's
    default_prompt: str = ""  # a name
    end_ids: list[int] = field(default_factory=list)  # these follow a text that is embedded
    dimensions: int = 0  # of an embedding, unless the caller says; 0 is all
    activation: str = "sigmoid"  # of a reranker's logit; or none
    truncation_side: str = "right"  # or left
    input_format: str = ""  # flat or structured, of the messages for input_template; or pair, with no template
    input_template: str = ""  # a chat template for what is embedded or ranked
    input_variables: dict[str, Any] = field(default_factory=dict)  # the template's, beside the messages
    separator_ids: list[int] = field(default_factory=list)  # between the two texts of a pair
    origin: dict[str, Any] = field(default_factory=dict)  # how the file was made
    test_vectors: list[dict[str, Any]] = field(default_factory=list)
    recurrent_layers: list[int] = field(default_factory=list)  # these keep a state, and no keys or values
    conv_shape: list[int] = field(default_factory=list)
    recurrent_shape: list[int] = field(default_factory=list)
    sampled_ids: int = 0  # ids from here on are past the tokenizer; 0 with no tokenizer
    cache_type: str = "float32"
    precision: str = "fp32"
    device: str = "cpu"
    graph: str = "fused"
    data_file: str = ""
    data_bytes: int = 0
    data_id: str = ""
    stop_ids: list[int] = field(default_factory=list)
    turn_end_ids: list[int] = field(default_factory=list)  # these stop a chat too
    bos_ids: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    verification: dict[str, Any] = field(default_factory=dict)
    special_tokens: dict[str, str] = field(default_factory=dict)
    chat_template: str = ""
    tool_chat_template: str = ""
    user_turn: list[str] = field(default_factory=list)  # the template's text before and after a lone question
    style: dict[str, Any] = field(default_factory=dict)  # how it thinks and calls tools, for hosts without Python
    tokenizer: str = field(default="", repr=False)
    native_graph: str = field(default="", repr=False)  # a serialized ONNX model, in base64
    native_cache_type: str = "fp16"
    mtp_model_graph: str = field(default="", repr=False)  # the native graph, with the hidden state of every token
    mtp_head_graph: str = field(default="", repr=False)  # and one that drafts from those
    vision: dict[str, int] = field(default_factory=dict)  # pad_id, token_side, min_pixels and max_pixels
    tower_graph: str = field(default="", repr=False)  # from an image's pixels to its rows; in base64
    native_tower_graph: str = field(default="", repr=False)  # the same, with its heavy work on the native kernels
    gpu_graph: str = field(default="", repr=False)  # a paged step for CUDA and WebGPU, in base64; see gpu.py
    gpu_copy_graph: str = field(default="", repr=False)
    gpu_settings: dict[str, Any] = field(default_factory=dict, repr=False)
    gpu_probe: dict[str, Any] = field(default_factory=dict, repr=False)
    graph_end: int = 0  # of a single file, whose native graph holds offsets into it
    stock_only: str = ""  # why there is no native graph; files from before there were any say nothing
    compact: bool = False  # only the native graph can read the weights, and the file's own graph is a refusal
    narrow: bool = False  # a compact file's token table has 6 bits, and its scales have 16

    @property
    def format_version(self) -> int:
        """The lowest whose readers would not misread the file."""
        if self.compact:
            return 5 if self.narrow else 4
        if self.dimensions or self.input_format or self.activation != "sigmoid" or self.truncation_side != "right":
            return 3
        return 2 if self.recurrent_layers or self.task != Task.GENERATE else 1

    @property
    def output_size(self) -> int:
        """The width of the logits, which for an embedder are its last hidden state."""
        return {Task.EMBED: self.hidden_size, Task.RERANK: 1}.get(self.task, self.vocab_size)

    @property
    def embedding_size(self) -> int:
        """Unless the caller asks for another."""
        return self.dimensions or self.hidden_size

    @property
    def stock_cache_type(self) -> str:
        """cache_type, which hosts read as the name of a tensor type, in the spelling of every other cache type."""
        return {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}[self.cache_type]

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if layer not in self.recurrent_layers]

    @property
    def state_floats(self) -> int:
        """Of one sequence."""
        return len(self.recurrent_layers) * (math.prod(self.conv_shape) + math.prod(self.recurrent_shape))

    def of_mtp_head(self) -> "Metadata":
        """The head, as a model of one layer over the same weights."""
        return replace(self, layers=1, recurrent_layers=[], native_graph=self.mtp_head_graph)

    def past_shapes(self, length: int) -> list[list[int]]:
        """Of one sequence, in the order of the graph's inputs."""
        cache, state = [[self.kv_heads, length, self.head_dim]] * 2, [self.conv_shape, self.recurrent_shape]
        return [shape for layer in range(self.layers) for shape in (state if layer in self.recurrent_layers else cache)]

    def to_entries(self) -> dict[str, str]:
        entries = {VERSION_KEY: str(self.format_version)}
        for item in fields(self):
            value = getattr(self, item.name)
            entries[KEY_PREFIX + item.name] = str(value) if item.type in (str, Task) else json.dumps(value)
        return entries

    @classmethod
    def from_entries(cls, entries: Mapping[str, str]) -> "Metadata":
        values: dict[str, Any] = {}
        for item in fields(cls):
            if (text := entries.get(KEY_PREFIX + item.name)) is not None:
                values[item.name] = value = item.type(text) if item.type in (str, Task) else json.loads(text)
                if type(value) is not (get_origin(item.type) or item.type):
                    raise ValueError(f"{item.name} has the wrong type")
        metadata = cls(**values)
        if min(metadata.layers, metadata.kv_heads, metadata.head_dim, metadata.vocab_size, metadata.max_positions) < 1:
            raise ValueError("a size is not positive")
        return metadata
