"""How much of a vision tower has to stay in floats.

A trained tower turns a few patches into huge outliers in its early blocks. Which patches those are hangs on small
differences, so rounding there can cost far more than rounding anywhere later.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qwen_export.model.ops.base import Ops, Weights
from qwen_export.model.tower import Tower
from qwen_export.quantize.tower import round_tower, transform_tower
from qwen_export.read.tower import TowerReader
from qwen_export.recipe import Recipe
from qwen_export.verify import limits
from qwen_export.verify.errors import overall_error
from qwen_export.verify.noise import RoundingOps
from qwen_runtime.runners.base import Floats

HEIGHT, WIDTH = 4, 7  # of the pictures, in tokens
_STEPS = 4


def with_tower_widths(reader: TowerReader, recipe: Recipe) -> Recipe:
    """The fewest leading blocks in floats that keep the rows close, on a scene and on a page."""
    config, depth = reader.tensors.config, reader.vision.depth
    side = reader.vision.patch * reader.vision.merge
    pictures = [scene(side), _page(side)]
    exact = [defined_rows(reader, recipe, Ops(config), picture, rounded=False) for picture in pictures]
    for count in sorted({depth * step // _STEPS for step in range(_STEPS + 1)}):
        tried = replace(recipe, float_tower_blocks=count)
        rows = (defined_rows(reader, tried, RoundingOps(config, tried), each, rounded=True) for each in pictures)
        if all(overall_error(*pair) <= limits.TOWER_AIM for pair in zip(rows, exact, strict=True)):
            break
    return tried


def defined_rows(reader: TowerReader, recipe: Recipe, ops: Ops, picture: Tensor, rounded: bool) -> Floats:
    def stage(name: str) -> Weights:
        transformed = transform_tower(reader.stage(name), recipe)
        return (round_tower(transformed, recipe) if rounded else transformed).weights

    side = len(picture) // HEIGHT
    return Tower(reader.vision, ops).forward(stage, picture.reshape(HEIGHT, side, WIDTH, side, 3)).numpy()


def scene(side: int) -> Tensor:
    """A sky, a sun and a striped field, with some grain. No two patches are alike."""
    y, x = np.mgrid[: HEIGHT * side, : WIDTH * side] / side
    picture = np.stack([90 + 15 * y, 140 + 10 * y, 240 - 6 * x], 2)
    picture[np.hypot(y - 1, x - 5) < 0.7] = (250, 220, 60)
    picture[y > 2.5] = np.stack([60 + 40 * np.sin(9 * x + 3 * y), 130 + 5 * x, 20 * y], 2)[y > 2.5]
    grainy = picture + np.random.default_rng(0).normal(0, 6, picture.shape)
    return torch.from_numpy(grainy.clip(0, 255).astype(np.uint8))


def _page(side: int) -> Tensor:
    """Lines of dark strokes on plain white, as in a screenshot."""
    y, x = np.mgrid[: HEIGHT * side, : WIDTH * side]
    is_ink = (y % 16 < 9) & (y > side) & (x > side) & (np.random.default_rng(0).random(y.shape) < 0.3)
    return torch.from_numpy(np.where(is_ink, 30, 255).astype(np.uint8)[..., None].repeat(3, 2))
