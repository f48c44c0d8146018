"""A second pass through a vision tower, straight from its tensors. It keeps the patches in rows until the end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.config import Vision
from qwen_export.read.checkpoint import Checkpoint


def run_original_tower(tensors: Checkpoint, vision: Vision, pixels: Tensor) -> Tensor:
    """uint8 [height, width, 3] to [tokens, levels * hidden]."""

    def module(name: str) -> tuple[Tensor, Tensor]:
        return tensors.read(f"{name}.weight").float(), tensors.read(f"{name}.bias").float()

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *module(name), eps=1e-6)

    def mlp(x: Tensor, name: str, approximate: str) -> Tensor:
        inner = F.gelu(F.linear(x, *module(f"{name}.linear_fc1")), approximate=approximate)
        return F.linear(inner, *module(f"{name}.linear_fc2"))

    def by_token(x: Tensor) -> Tensor:
        grid, merge = x.reshape(height, width, -1), vision.merge
        return torch.cat([grid[y::merge, x::merge] for y in range(merge) for x in range(merge)], 2).flatten(0, 1)

    picture = ((pixels - torch.tensor(vision.mean)) / torch.tensor(vision.deviation)).permute(2, 0, 1)
    frames, stride = picture[:, None].expand(-1, vision.frames, -1, -1), (vision.frames, vision.patch, vision.patch)
    patches = F.conv3d(frames, *module("patch_embed.proj"), stride=stride)[:, 0]
    _, height, width = patches.shape
    table = tensors.read("pos_embed.weight").float().T.reshape(1, -1, vision.table_side, vision.table_side)
    x = (patches + F.interpolate(table, (height, width), mode="bilinear", align_corners=True)[0]).flatten(1).T

    quarter, numbers = vision.width // vision.heads // 4, torch.arange(height * width)[:, None]
    frequencies = vision.rope_base ** -(torch.arange(quarter) / quarter)
    angles = torch.cat([numbers // width * frequencies, numbers % width * frequencies], 1)
    turns = torch.polar(torch.ones_like(angles), angles)
    deep: list[Tensor] = []
    for index in range(vision.depth):
        block = f"blocks.{index}"
        qkv = F.linear(norm(x, f"{block}.norm1"), *module(f"{block}.attn.qkv"))
        q, k, v = qkv.reshape(len(x), 3, vision.heads, -1).permute(1, 2, 0, 3)
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turns).flatten(2) for each in (q, k))
        x = x + F.linear(
            F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1), *module(f"{block}.attn.proj")
        )
        x = x + mlp(norm(x, f"{block}.norm2"), f"{block}.mlp", "tanh")
        if index in vision.deep_blocks:
            merger = f"deepstack_merger_list.{len(deep)}"
            deep.append(mlp(norm(by_token(x), f"{merger}.norm"), merger, "none"))
    return torch.cat([mlp(by_token(norm(x, "merger.norm")), "merger", "none"), *deep], 1)
