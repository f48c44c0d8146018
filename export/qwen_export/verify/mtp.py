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
from qwen_export.verify.original import Original, run_original_mtp
from qwen_runtime.backend.base import Floats, Kind, Span
from qwen_runtime.backend.mtp import HiddenInputs, head_metadata
from qwen_runtime.backend.native_session import NativeSession, pages_for
from qwen_runtime.cache.base import Place
from qwen_runtime.format.contract import LOGITS, NEXT_HIDDEN, Metadata


def check_mtp(
    path: Path, metadata: Metadata, checkpoint: Checkpoint, original: Original, recipe: Recipe, tolerance: float
) -> dict[str, float]:
    """It is given the original's hidden states, so that the model's own rounding hides nothing."""
    ids = original.ids
    feeding = replace(metadata, native_graph=metadata.mtp_model_graph)
    plain, fed = (_run(path, each, ids, None, [LOGITS])[0] for each in (metadata, feeding))
    if not np.array_equal(plain, fed):
        refuse("the graph that feeds the MTP head gives other logits than the model's own")

    expected_hidden, expected_logits = run_original_mtp(checkpoint, mtp_head(checkpoint), original)
    given, wanted = (turn(each) if recipe.rotated else each for each in (original.hidden[:-1], expected_hidden))
    logits, hidden = _run(path, head_metadata(metadata), ids[1:], given.numpy(), [LOGITS, NEXT_HIDDEN])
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


def _run(path: Path, metadata: Metadata, ids: list[int], hidden: Floats | None, names: list[str]) -> list[Floats]:
    """A prompt, and one step on top of it."""
    pages, extras = list(range(pages_for(len(ids)))), [] if hidden is None else [HiddenInputs(metadata)]
    session = NativeSession(path, metadata, "fp32", len(pages), states=2, exact=True, streamed=True, extras=extras)
    steps = []
    for index, (start, end) in enumerate([(0, len(ids) - 1), (len(ids) - 1, len(ids))]):
        span = Span(
            Kind.PROMPT,
            Place(start, pages),
            ids[start:end],
            end - start,
            hidden=None if hidden is None else hidden[start:end],
        )
        steps.append(
            session.run(span.tokens, [(start, span.rows, span.rows, 0)], pages, [(index, index + 1)], names, [span])
        )
    return [np.concatenate(parts) for parts in zip(*steps, strict=True)]
