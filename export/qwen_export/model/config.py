"""The shape and settings of a model."""

from dataclasses import dataclass

from qwen_export.model.rope import Rope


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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_sizes(self) -> list[int]:
        return [self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim]
