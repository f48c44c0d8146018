"""A vision tower's tensors, as stages under the definition's names."""

from torch import Tensor

from qwen_export.model.config import Vision
from qwen_export.model.table import Shape
from qwen_export.model.tower import STEM, block_name, merger_name
from qwen_export.model.weights import Stage
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import VISION

Modules = dict[str, tuple[str, Shape]]  # by our name: the checkpoint's, and its weight's shape


class TowerReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.config.vision is not None
        self.vision = vision = checkpoint.config.vision
        self._modules = _modules(vision, checkpoint.config.hidden_size)
        self.tensors = checkpoint.part(VISION, checkpoint.config, tower_shapes(vision, checkpoint.config.hidden_size))
        self.stage_names = list(self._modules)

    def stage(self, name: str) -> Stage:
        weights: dict[str, Tensor] = {}
        for own, (module, _) in self._modules[name].items():
            weights |= {own: self.tensors.read(f"{module}.weight"), f"{own}_bias": self.tensors.read(f"{module}.bias")}
        if name == STEM:
            weights["patch"] = weights["patch"].float().sum(2).flatten(1)  # every frame shows the same picture
            weights["position_table"] = self.tensors.read("pos_embed.weight")
        return Stage(name, weights)


def tower_shapes(vision: Vision, hidden: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {"pos_embed.weight": (vision.table_side**2, vision.width)}
    for name, shape in (module for stage in _modules(vision, hidden).values() for module in stage.values()):
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _modules(vision: Vision, hidden: int) -> dict[str, Modules]:
    width, joined = vision.width, vision.width * vision.merge**2
    stages: dict[str, Modules] = {
        STEM: {"patch": ("patch_embed.proj", (width, 3, vision.frames, vision.patch, vision.patch))}
    }
    for index in range(vision.depth):
        block = f"blocks.{index}"
        stages[block_name(index)] = {
            "attention_norm": (f"{block}.norm1", (width,)),
            "qkv": (f"{block}.attn.qkv", (3 * width, width)),
            "out": (f"{block}.attn.proj", (width, width)),
            "mlp_norm": (f"{block}.norm2", (width,)),
            "up": (f"{block}.mlp.linear_fc1", (vision.inner_size, width)),
            "down": (f"{block}.mlp.linear_fc2", (width, vision.inner_size)),
        }
    for level in range(vision.levels):
        merger = f"deepstack_merger_list.{level - 1}" if level else "merger"
        stages[merger_name(level)] = {
            "mlp_norm": (f"{merger}.norm", (joined if level else width,)),
            "up": (f"{merger}.linear_fc1", (joined, joined)),
            "down": (f"{merger}.linear_fc2", (hidden, joined)),
        }
    return stages
