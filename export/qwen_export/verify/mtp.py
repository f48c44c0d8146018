"""Check an MTP head's own outputs. A wrong head would still give right text, only slowly."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from qwen_export.quantize.rotation import turn
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head
from qwen_export.recipe import Recipe
from qwen_export.verify import limits
from qwen_export.verify.errors import errors_by_position, refuse
from qwen_export.verify.native import run_exactly
from qwen_export.verify.original import Original, run_original_mtp
from qwen_runtime.format.contract import LOGITS, NEXT_HIDDEN, Metadata


def check_mtp(
    path: Path, metadata: Metadata, checkpoint: Checkpoint, original: Original, recipe: Recipe, tolerance: float
) -> dict[str, float]:
    """It is given the original's hidden states, so that the model's own rounding hides nothing."""
    ids = original.ids
    feeding = replace(metadata, native_graph=metadata.mtp_model_graph)
    plain, fed = (run_exactly(path, each, ids, [LOGITS])[0] for each in (metadata, feeding))
    if not np.array_equal(plain, fed):
        refuse("the graph that feeds the MTP head gives other logits than the model's own")

    expected_hidden, expected_logits = run_original_mtp(checkpoint, mtp_head(checkpoint), original)
    given, wanted = (turn(each) if recipe.rotated else each for each in (original.hidden[:-1], expected_hidden))
    logits, hidden = run_exactly(path, metadata.of_mtp_head(), ids[1:], [LOGITS, NEXT_HIDDEN], hidden=given.numpy())
    figures = {}
    for name, actual, expected, rounded_limit in [
        ("states", hidden, wanted, limits.MTP_TOLERANCE),
        ("logits", logits, expected_logits[:, : logits.shape[1]], limits.KERNEL_TOLERANCE),  # from a 4-bit table
    ]:
        limit = tolerance if recipe.exact else rounded_limit
        # The median, since rounding makes a router choose another expert here and there.
        if not (error := float(np.median(errors_by_position(actual, expected.numpy())))) <= limit:
            refuse(f"the MTP head's {name} are off by {error:.2g} from the checkpoint's (limit {limit:.2g})")
        figures[f"{name}_error"] = float(f"{error:.3g}")
    return figures
