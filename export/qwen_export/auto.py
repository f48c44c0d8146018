"""--precision auto: the narrowest weights that keep within a loss."""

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
from qwen_export.quantize.harm import WIDTHS, measure_harms
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_export.verify.quality import reference_logits, score
from qwen_export.write import bundle
from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.format.contract import Metadata

_ATTEMPTS = 3  # and one more at 8 bits throughout, if none was within the budget
_AIM, _CLOSE_ENOUGH = 0.9, 0.75  # shares of the budget
_HARM_SEQUENCES = 16

Write = Callable[[Recipe, Path], tuple[ir.Model, Metadata]]


class _Attempt(NamedTuple):
    model: ir.Model
    metadata: Metadata
    folder: Path
    mean_bits: float


def search(
    checkpoint: Checkpoint, recipe: Recipe, budget: float, ids: Tensor, sampler: Path, folder: Path, write: Write
) -> tuple[ir.Model, Metadata]:
    """Leaves the chosen export in the folder. Each attempt is scored on fresh text, and corrects the next one's aim."""
    harms = measure_harms(checkpoint, ids[:: max(1, len(ids) // _HARM_SEQUENCES)])
    best: _Attempt | None = None
    allowed, least_loss, tried = _AIM * budget, float("inf"), []
    for number in range(1, _ATTEMPTS + 2):
        widths = harms.widths_within(allowed if number <= _ATTEMPTS else 0)
        mean_bits, own = harms.mean_bits(widths), folder / f"attempt{number}"
        if widths in tried or (best and mean_bits >= best.mean_bits):
            break
        tried.append(widths)
        own.mkdir()
        model, metadata = write(replace(recipe, widths=widths), own)
        text = samples.from_model(sampler, metadata, seed=number)
        figures = score(Model(own / bundle.STAGED_GRAPH).logits, text, reference_logits(checkpoint, text))
        loss, least_loss = figures["kl"], min(least_loss, figures["kl"])
        say(f"{_in_words(widths)}, {mean_bits:.2f} on average: KL {loss:.3g} on {figures['tokens']} fresh tokens")
        if loss <= budget:
            found = {"widths": widths, "mean_bits": round(mean_bits, 2), "max_kl": budget}
            found |= {"held_out_kl": float(f"{loss:.3g}"), "held_out_tokens": figures["tokens"]}
            best = _Attempt(model, replace(metadata, origin=metadata.origin | found), own, mean_bits)
            if loss >= _CLOSE_ENOUGH * budget:
                break
        aim = _AIM if best else _AIM ** (2 * number)  # lower after each miss, since the last resort is slow
        allowed = harms.total(widths) * aim * budget / max(loss, 1e-9)
    if best is None:
        raise QwenOnnxError(
            f"no widths keep the KL within {budget:g}: the best was {least_loss:.3g}; "
            "raise --max-kl, or use --precision fp32. Nothing was written"
        )
    for name in (bundle.STAGED_GRAPH, bundle.STAGED_DATA):
        shutil.move(best.folder / name, folder / name)
    say(f"chose {best.mean_bits:.2f} bits on average, for a KL of {best.metadata.origin['held_out_kl']}")
    return best.model, best.metadata


def _in_words(widths: dict[str, int]) -> str:
    counts = Counter(widths.values())
    return "matrices: " + ", ".join(f"{counts[bits]} of {bits} bits" for bits in WIDTHS if counts[bits])
