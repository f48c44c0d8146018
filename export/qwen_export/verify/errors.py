"""How the gate measures a difference, and how it says no."""

import math
from typing import NoReturn

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.weights import Quantized, row_chunks
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import LOGITS
from qwen_runtime.runners.base import Floats


def refuse(reason: str) -> NoReturn:
    raise QwenOnnxError(f"verification failed: {reason}. Nothing was written")


def errors_by_position(actual: Floats, expected: Floats) -> Floats:
    if expected.shape[-1] == 1:  # a reranker's logit passes through zero, so its typical size is the measure
        return (abs(actual - expected) / max(float(np.sqrt((expected**2).mean())), 1))[:, 0]
    errors: Floats = np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-20)
    return errors


def worst_error(actual: Floats, expected: Floats) -> float:
    return float(errors_by_position(actual, expected).max())


def forgive_ties(actual: Floats, expected: Floats) -> Floats:
    """A near tie for the last rescored place may fall either way, which changes two logits of that position."""
    worst = np.argpartition(abs(actual - expected), -2)[:, -2:]
    forgiven = actual.copy()
    np.put_along_axis(forgiven, worst, np.take_along_axis(expected, worst, -1), -1)
    return forgiven


def overall_error(actual: Floats, expected: Floats) -> float:
    return worst_error(actual.reshape(1, -1), expected.reshape(1, -1))


def against_embedding(outputs: dict[str, Tensor], stage: str) -> Floats:
    """A rotation changes the stream's coordinates, but not its products with the embedding's rows.

    Those count alike, or a first token a thousand times the rest would be all that is measured.
    """
    return (outputs[stage] @ F.normalize(outputs["embedding"], dim=-1).T).float().numpy()


def describe(stage: str) -> str:
    return {"embedding": "the embedding", "head": "the head", LOGITS: "the head"}.get(
        stage, stage.replace("layers.", "layer ")
    )


def rounding_steps(matrix: Tensor, rounded: Quantized) -> float:
    """The root-mean-square error, in steps of the finest even grid that spans each block and zero."""
    errors = steps = 0.0
    for rows in row_chunks(matrix):
        blocks = matrix[rows].float().reshape(rounded[rows].codes.shape)
        spans = blocks.amax(-1).clamp(min=0) - blocks.amin(-1).clamp(max=0)
        steps += float((spans / (2**rounded.bits - 1)).clamp(min=1e-7).square().sum())
        errors += float(rounded[rows].float().reshape(blocks.shape).sub_(blocks).square_().mean(-1).sum())
    return math.sqrt(errors / steps)
