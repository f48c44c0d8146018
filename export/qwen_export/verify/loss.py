"""What quantizing costs, in the terms of a model's task."""

import torch.nn.functional as F
from torch import Tensor

from qwen_export.verify.quality import divergence
from qwen_runtime.format.contract import Task


def loss_figures(task: Task, original: Tensor, outputs: Tensor) -> dict[str, float]:
    """Over all positions."""
    if task == Task.EMBED:
        return {"cosine": float(F.cosine_similarity(original.double(), outputs.double()).mean())}
    if task == Task.RERANK:
        kl, _ = divergence(F.pad(original, (1, 0)), F.pad(outputs, (1, 0)))
        return {"kl": float(kl.mean()), "score_error": float((original.sigmoid() - outputs.sigmoid()).abs().max())}
    kl, agrees = divergence(original, outputs)
    return {"kl": float(kl.mean()), "top_token_agreement": float(agrees.float().mean())}


def distance(figures: dict[str, float]) -> float:
    """0 for no loss."""
    return figures["kl"] if "kl" in figures else 1 - figures["cosine"]
