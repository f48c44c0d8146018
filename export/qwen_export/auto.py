"""--precision auto: export what the search asks for, score it, and keep what it chooses."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from qwen_export.progress import say
from qwen_export.quantize import samples
from qwen_export.quantize.choice import choose, widths_of
from qwen_export.quantize.harm import WIDTHS, Harms, measure_harms
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import HEAD, Recipe
from qwen_export.verify.quality import from_all_logits, reference_logits, score, second_half
from qwen_export.write import bundle
from qwen_runtime import Model
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import read_metadata

_HARM_SEQUENCES = 16

Write = Callable[[Recipe, Path], tuple[ir.Model, Metadata]]


class _Staged(NamedTuple):
    recipe: Recipe
    model: ir.Model
    metadata: Metadata
    folder: Path


def search(
    checkpoint: Checkpoint, recipe: Recipe, budget: float, ids: Tensor, sampler: Path, folder: Path, write: Write
) -> tuple[ir.Model, Metadata]:
    """Leaves the chosen export in the folder. All are scored on one text, which none was calibrated on."""
    harms = measure_harms(checkpoint, ids[:_HARM_SEQUENCES])
    if recipe.head_bits is None:  # this kind of graph has no coarse table to spend bits on
        harms = Harms(harms.at_four_bits | {HEAD: 0.0}, harms.weights_read)
    unused = range(samples.BATCHES, samples.BATCHES + 1)
    fresh = samples.from_model(sampler, read_metadata(sampler), unused, "sampling text to check on")
    text = list(map(second_half, fresh.tolist()))
    within: list[_Staged] = []

    def measure(candidate: Recipe) -> float:
        (own := folder / f"attempt{len(within)}").mkdir()
        model, metadata = write(candidate, own)
        bundle.save_graph(model, metadata, own / bundle.STAGED_GRAPH)  # with the cache type that the gate chose
        with Model(own / bundle.STAGED_GRAPH) as loaded:
            figures = score(from_all_logits(loaded.logits), text, reference_logits(checkpoint, text))
        widths, loss, tokens = widths_of(candidate, harms), figures["kl"], figures["tokens"]
        mean_bits = harms.mean_bits(widths)
        say(f"{_in_words(candidate)}, {mean_bits:.2f} bits on average: KL {loss:.3g} on {tokens} fresh tokens")
        if loss <= budget:
            found = {"widths": widths, "mean_bits": round(mean_bits, 2), "max_kl": budget}
            found |= {"held_out_kl": float(f"{loss:.3g}"), "held_out_tokens": tokens}
            origin = metadata.origin | found | ({} if candidate.calibrate else {"rounding": "to nearest"})
            within.append(_Staged(candidate, model, replace(metadata, precision=recipe.precision, origin=origin), own))
        else:
            bundle.discard(own)
        return loss

    best = choose(recipe, harms, budget, measure)
    staged = next(staged for staged in within if staged.recipe == best.recipe)
    for name in (bundle.STAGED_GRAPH, bundle.STAGED_DATA):
        shutil.move(staged.folder / name, folder / name)
    say(f"chose {_in_words(best.recipe)}, {best.mean_bits:.2f} bits on average, for a KL of {best.loss:.3g}")
    return staged.model, staged.metadata


def _in_words(recipe: Recipe) -> str:
    if not (counts := Counter(recipe.widths.values())):
        return f"plain {recipe.precision}"
    return "a mix (" + ", ".join(f"{counts[bits]} matrices of {bits} bits" for bits in WIDTHS if counts[bits]) + ")"
