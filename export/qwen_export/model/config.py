"""The shape and settings of a model."""

from dataclasses import dataclass

from qwen_export.model.rope import Rope
from qwen_runtime.format.contract import Task


@dataclass(frozen=True)
class DeltaNet:
    """The gated DeltaNet mixer, which keeps a state of fixed size in place of keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int  # neighbours share a key head
    key_dim: int
    value_dim: int
    kernel: int  # of the convolution

    @property
    def qkv_sizes(self) -> list[int]:
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def mixed_sizes(self) -> list[int]:
        """Its input: Q, K and V together, the output's gate, the write strengths and the decay steps."""
        return [sum(self.qkv_sizes), self.qkv_sizes[2], self.value_heads, self.value_heads]

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (sum(self.qkv_sizes), self.kernel - 1), (self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]
    count: int
    active: int  # for each token
    size: int
    normalized: bool  # whether the chosen experts' shares are scaled to add up to 1
    shared_size: int  # of one more expert that every token takes; 0 for none


@dataclass(frozen=True)
class Vision:
    """A tower, and how images are prepared for it."""

    depth: int
    width: int
    heads: int
    inner_size: int
    patch: int  # pixels a side
    merge: int  # patches a side, in a token
    frames: int  # in a patch; a still image fills them all
    table_side: int  # of the learned positions
    rope_base: float
    deep_blocks: tuple[int, ...]  # DeepStack: what each gives is added to the stream after one of the first layers
    mean: tuple[float, ...]  # of each colour, out of 255, as is the deviation
    deviation: tuple[float, ...]
    pad_id: int
    min_pixels: int
    max_pixels: int

    @property
    def levels(self) -> int:
        """An image's row is this many times as wide as the stream."""
        return 1 + len(self.deep_blocks)


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer; None is full attention
    max_positions: int
    norm_epsilon: float
    rope: Rope
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    rotary_dim: int  # RoPE turns a head's first channels
    gated_attention: bool = False
    offset_norms: bool = False  # the checkpoint stores each gain less 1
    delta_net: DeltaNet | None = None
    experts: Experts | None = None
    task: Task = Task.GENERATE
    vision: Vision | None = None  # only if images were asked for

    @property
    def output_size(self) -> int:
        return {Task.EMBED: self.hidden_size, Task.RERANK: 1}.get(self.task, self.vocab_size)

    def delta_net_at(self, layer: int) -> DeltaNet | None:
        return self.delta_net if self.delta_net and layer in self.delta_net.layers else None

    def experts_at(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if not self.delta_net_at(layer)]

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_sizes(self) -> list[int]:
        return [self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim]
