"""Rotary position embedding: its settings, its frequencies, and the rotation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qwen_export.read.jsonobject import Settings


@dataclass(frozen=True)
class Rope:
    base: float
    kind: str = "default"
    factor: float = 1.0
    original_positions: int = 0
    # Pairs that turn more than fast_turns times over the original context stay as they are;
    # those that turn less than slow_turns times are slowed by the whole factor.
    fast_turns: float = 0.0
    slow_turns: float = 0.0
    truncate: bool = True
    amplitude: float = 1.0

    @property
    def extended_positions(self) -> int:
        """Qwen's recipe for YaRN leaves max_position_embeddings at the unscaled length."""
        return int(self.factor * self.original_positions) if self.kind == "yarn" else 0

    def frequencies(self, head_dim: int) -> Tensor:
        periods = self.base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        plain: Tensor = 1.0 / periods
        if self.kind == "yarn":
            kept = 1 - self._yarn_ramp(head_dim)
            blended: Tensor = 1.0 / (self.factor * periods) * (1 - kept) + plain * kept
            return blended
        if self.kind == "llama3":
            turns = self.original_positions / (2 * math.pi / plain)
            kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
            return (1 - kept) * plain / self.factor + kept * plain
        return plain / self.factor

    def _yarn_ramp(self, head_dim: int) -> Tensor:
        first, last = (
            head_dim * math.log(self.original_positions / (2 * math.pi * turns)) / (2 * math.log(self.base))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return ((torch.arange(head_dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)


def tables(positions: Tensor, frequencies: Tensor, amplitude: float) -> tuple[Tensor, Tensor]:
    """cos and sin, [..., head_dim / 2], at these positions."""
    angles = positions.float().unsqueeze(-1) * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)


def whole_tables(rope: Rope, head_dim: int, positions: int) -> dict[str, Tensor]:
    cos, sin = tables(torch.arange(positions), rope.frequencies(head_dim), rope.amplitude)
    return {"cos_table": cos, "sin_table": sin}


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + head_dim / 2) of a head by its angle."""
    half = heads.shape[-1] // 2
    first, second = heads[..., :half], heads[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def read_rope(config: Settings, max_positions: int) -> Rope:
    settings = _gather(config)
    kind = settings.get("rope_type", "default")
    if kind not in ("default", "linear", "yarn", "llama3"):
        settings.refuse("rope_type", "only default, linear, yarn and llama3 RoPE are supported")
    if settings.positive("partial_rotary_factor", 1) != 1:
        settings.refuse("partial_rotary_factor", "only whole heads can be rotated")
    original = settings.count("original_max_position_embeddings", max_positions)
    rope = Rope(settings.positive("rope_theta", 10000.0), kind, original_positions=original)
    if rope.base <= 1:
        settings.refuse("rope_theta", "must be above 1")
    if kind == "linear":
        rope = replace(rope, factor=settings.positive("factor"))
    elif kind == "llama3":
        fast, slow = settings.positive("high_freq_factor"), settings.positive("low_freq_factor")
        if fast <= slow:
            settings.refuse("high_freq_factor", "must be above low_freq_factor")
        rope = replace(rope, factor=settings.positive("factor"), fast_turns=fast, slow_turns=slow)
    elif kind == "yarn":
        rope = _read_yarn(rope, settings, max_positions)
    for key, value in settings.unread().items():
        if value is not None:
            settings.refuse(key, f"not a setting of {kind} RoPE")
    return rope


def _read_yarn(rope: Rope, settings: Settings, max_positions: int) -> Rope:
    factor = settings.positive("factor", max_positions / rope.original_positions if "factor" in settings else None)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if all([settings.get("mscale"), settings.get("mscale_all_dim")]):
        amplitude = (1 + growth * settings.positive("mscale")) / (1 + growth * settings.positive("mscale_all_dim"))
    return replace(
        rope,
        factor=factor,
        fast_turns=settings.positive("beta_fast", 32),
        slow_turns=settings.positive("beta_slow", 1),
        truncate=settings.flag("truncate", True),
        amplitude=settings.positive("attention_factor", amplitude),
    )


def _gather(config: Settings) -> Settings:
    """RoPE's settings have lived in three places; merge them, and refuse any that disagree."""
    top_level = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    merged: dict[str, Any] = {key: config.get(key) for key in top_level if config.get(key) is not None}
    for place in ("rope_parameters", "rope_scaling"):
        block = config.get(place, {})
        if not isinstance(block, dict):
            config.refuse(place, "must be an object or null")
        for name, value in block.items():
            key = "rope_type" if name == "type" else name
            if merged.get(key) is None:
                merged[key] = value
            elif value is not None and value != merged[key]:
                config.refuse(place, f"its {name}, {value}, conflicts with {key} {merged[key]}; keep one")
    return Settings(merged, config.origin)
