"""The gate for images: the tower on a built-in picture, and then the whole chain again on a passage that shows it."""

import base64
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from qwen_export.model.ops.base import Ops
from qwen_export.quantize.rotation import turn
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tower import TowerReader
from qwen_export.recipe import Recipe
from qwen_export.verify import limits
from qwen_export.verify.errors import overall_error, refuse, worst_error
from qwen_export.verify.gate import Figures, Gate
from qwen_export.verify.noise import exact_limits
from qwen_export.verify.original import SeenImage, run_original
from qwen_export.verify.original_tower import run_original_tower
from qwen_export.verify.probe import probe_ids
from qwen_export.verify.tower_widths import HEIGHT, WIDTH, defined_rows, scene
from qwen_export.verify.trace import use_exact_arithmetic
from qwen_export.write.native_graph import encode
from qwen_runtime.format.contract import Metadata
from qwen_runtime.parts.tower import Tower
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.sight import Placed

_TEXT_BEFORE, _TEXT_AFTER = 12, 20  # so that the probe's steps cut the picture, and go on after it


class ImageGate:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, metadata: Metadata, max_kl: float) -> None:
        self._reader, self._recipe, self._config = TowerReader(checkpoint), recipe, checkpoint.config
        vision = self._reader.vision
        self._pixels = scene(vision.patch * vision.merge)
        rows = run_original_tower(self._reader.tensors, vision, self._pixels)
        text = probe_ids(metadata)
        ids = text[:_TEXT_BEFORE] + [vision.pad_id] * len(rows) + text[_TEXT_BEFORE:][:_TEXT_AFTER]
        original = run_original(checkpoint, ids, SeenImage(_TEXT_BEFORE, HEIGHT, WIDTH, rows))
        levels = rows.unflatten(1, (vision.levels, -1))
        self._rows: Floats = (turn(levels) if recipe.rotated else levels).flatten(1).numpy()
        _hold("the tower's definition", worst_error(self._defined(False), self._rows), limits.EXACT_TOLERANCE)
        # The decoder is given the original's rows, so that the tower's rounding hides nothing.
        placed = Placed(_TEXT_BEFORE, HEIGHT, WIDTH, self._rows)
        self.answer = Gate(self._config, recipe, max_kl, original, exact_limits(checkpoint, original), [placed])

    def check(self, path: Path, metadata: Metadata, verbose: bool) -> Figures:
        graph = ir.from_proto(onnx.load_from_string(base64.b64decode(metadata.tower_graph)))
        use_exact_arithmetic(graph.graph)
        exact, defined = replace(metadata, tower_graph=encode(graph)), self._defined(True)
        exact_error = error = 0.0
        for native in [False, True] if metadata.native_tower_graph and not library.why_unusable() else [False]:
            name = "the tower's native graph" if native else "the tower's graph"
            exact_error = max(exact_error, worst_error(self._run(path, exact, native, True), defined))
            _hold(name, exact_error, limits.EXACT_TOLERANCE)
            error = max(error, overall_error(self._run(path, metadata, native, False), self._rows))
            _hold(
                f"{name}, as it runs,", error, limits.KERNEL_TOLERANCE if self._recipe.bits else limits.EXACT_TOLERANCE
            )
        answer = self.answer.check(path, metadata, verbose).verification
        figures = {"tower_exact_error": exact_error, "tower_error": error}
        figures |= {f"answer_{name}": answer[name] for name in ("relative_error", "kl") if name in answer}
        return {name: float(f"{figure:.3g}") for name, figure in figures.items()}

    def _run(self, path: Path, metadata: Metadata, native: bool, exact: bool) -> Floats:
        return Tower(path, metadata, Loading(exact=exact), native).run(self._pixels.numpy())

    def _defined(self, rounded: bool) -> Floats:
        return defined_rows(self._reader, self._recipe, Ops(self._config), self._pixels, rounded)


def _hold(what: str, error: float, limit: float) -> None:
    if not error <= limit:
        refuse(f"{what} is off by {error:.2g} on a picture (limit {limit:g})")
