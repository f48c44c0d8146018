"""The vision tower of Qwen3.5 and Qwen3-VL: from one image's pixels to a row for each of its tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.config import Vision
from qwen_export.model.ops.base import Ops, Weights, dense

STEM = "vision.stem"


def block_name(index: int) -> str:
    return f"vision.blocks.{index}"


def merger_name(level: int) -> str:
    return f"vision.mergers.{level}"


class Tower:
    def __init__(self, vision: Vision, ops: Ops) -> None:
        self.vision, self.ops = vision, ops

    def forward(self, stage: Callable[[str], Weights], pixels: Tensor) -> Tensor:
        """uint8 [rows, side, columns, side, 3], which is how a picture lies in memory, to [tokens, levels * hidden]."""
        vision, stem = self.vision, stage(STEM)
        height, width = pixels.shape[0] * vision.merge, pixels.shape[2] * vision.merge
        x = self.ops.linear(self.patches(pixels), stem["patch"], stem["patch_bias"])
        x = x + self.in_token_order(self.learned_positions(dense(stem["position_table"]).float(), height, width))
        cos, sin = self.rope_tables(height, width)
        deep = []
        for index in range(vision.depth):
            x = self.block(stage(block_name(index)), x, cos, sin)
            if index in vision.deep_blocks:
                deep.append(self.merger(stage(merger_name(1 + vision.deep_blocks.index(index))), x, norm_first=False))
        return torch.cat([self.merger(stage(merger_name(0)), x, norm_first=True), *deep], 2)[0]

    def patches(self, pixels: Tensor) -> Tensor:
        """[1, patches, colour * patch * patch], token by token."""
        vision, (rows, _, columns, _, _) = self.vision, pixels.shape
        values = (pixels.float() - torch.tensor(vision.mean)) / torch.tensor(vision.deviation)
        cut = values.reshape(rows, vision.merge, vision.patch, columns, vision.merge, vision.patch, 3)
        return cut.permute(0, 3, 1, 4, 6, 2, 5).reshape(1, -1, 3 * vision.patch**2)

    def in_token_order(self, grid: Tensor) -> Tensor:
        """[height, width, size] to [1, patches, size]."""
        merge, (height, width, size) = self.vision.merge, grid.shape
        return grid.reshape(height // merge, merge, width // merge, merge, size).transpose(1, 2).reshape(1, -1, size)

    def learned_positions(self, table: Tensor, height: int, width: int) -> Tensor:
        """The square table, stretched over the patches."""
        side = self.vision.table_side
        by_row = (self.stretch(height) @ table.reshape(side, -1)).reshape(height, side, -1)
        return self.stretch(width) @ by_row

    def stretch(self, count: int) -> Tensor:
        """[count, side]: linear interpolation, in which the first and last entries meet the table's."""
        side, steps = self.vision.table_side, torch.arange(count).float()
        places = steps * (side - 1) / steps[-1].clamp(min=1)
        return (1 - (places.unsqueeze(1) - torch.arange(side)).abs()).clamp(min=0)

    def rope_tables(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Half of a head's pairs follow the row, and half the column."""
        frequencies = rope.Rope(self.vision.rope_base).frequencies(self.vision.width // self.vision.heads // 2)
        grid = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"), 2)
        cos, sin = rope.tables(self.in_token_order(grid)[0], frequencies, 1)
        return cos.flatten(1), sin.flatten(1)

    def block(self, w: Weights, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ops = self.ops
        qkv = ops.linear(ops.layer_norm(x, w["attention_norm"], w["attention_norm_bias"]), w["qkv"], w["qkv_bias"])
        x = x + ops.linear(ops.unmasked_attention(qkv, cos, sin, self.vision.heads), w["out"], w["out_bias"])
        return x + self._mlp(w, ops.layer_norm(x, w["mlp_norm"], w["mlp_norm_bias"]), "tanh")

    def merger(self, w: Weights, x: Tensor, norm_first: bool) -> Tensor:
        """A token's patches become one row."""
        shape = (1, -1, self.vision.merge**2 * self.vision.width)
        normed = self.ops.layer_norm(x if norm_first else x.reshape(shape), w["mlp_norm"], w["mlp_norm_bias"])
        return self._mlp(w, normed.reshape(shape), "none")

    def _mlp(self, w: Weights, x: Tensor, approximate: str) -> Tensor:
        inner = self.ops.gelu(self.ops.linear(x, w["up"], w["up_bias"]), approximate)
        return self.ops.linear(inner, w["down"], w["down_bias"])
