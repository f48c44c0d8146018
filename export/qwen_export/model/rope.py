"""Rotary position embedding: its frequencies, and the rotation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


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
    sections: tuple[int, ...] = ()  # for images: how many pairs follow time, row and column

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

    def axes(self, pairs: int) -> list[int]:
        """Which of a token's three positions each pair follows. They take turns, until a section is used up."""
        return [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in range(pairs)]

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
    return pair_tables(positions.unsqueeze(-1), frequencies, amplitude)


def pair_tables(positions: Tensor, frequencies: Tensor, amplitude: float) -> tuple[Tensor, Tensor]:
    """Each pair may have a position of its own."""
    angles = positions.float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)


def whole_tables(rope: Rope, head_dim: int, positions: int) -> dict[str, Tensor]:
    cos, sin = tables(torch.arange(positions), rope.frequencies(head_dim), rope.amplitude)
    return {"cos_table": cos, "sin_table": sin}


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + half) of a head by its angle. Channels past the pairs stay as they are."""
    half = cos.shape[-1]
    first, second = heads[..., :half], heads[..., half : 2 * half]
    rest = [heads[..., 2 * half :]] if 2 * half < heads.shape[-1] else []
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1)
