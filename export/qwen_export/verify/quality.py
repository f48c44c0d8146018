"""How far one model's predictions are from another's."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.ops.base import Ops
from qwen_export.model.staged import StagedRun
from qwen_export.progress import progress
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime.backend.base import Floats
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task


def divergence(original: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Per position: KL(original, logits) in nats, and whether the top tokens agree."""
    target, other = original.log_softmax(-1), logits.log_softmax(-1)
    kl = (target.exp() * (target - other)).sum(-1, dtype=torch.float64)
    return kl, original.argmax(-1) == logits.argmax(-1)


def cut_windows(ids: list[int], size: int, count: int) -> Tensor:
    """The first whole windows, [windows, size]. A text shorter than one window is one window."""
    size = min(size, len(ids))
    return torch.tensor(ids[: min(count, len(ids) // size) * size]).reshape(-1, size)


def original_logits(source: str, windows: Tensor, export: Metadata) -> Iterator[Tensor]:
    """The checkpoint's float32 logits, window by window, with one layer in memory at a time."""
    checkpoint = Checkpoint(source, task=Task.GENERATE)
    config = checkpoint.config
    for name in ("layers", "hidden_size", "kv_heads", "head_dim", "vocab_size"):
        if (theirs := getattr(config, name)) != (ours := getattr(export, name)):
            raise InputError(f"{source}: another model: its {name} is {theirs}, and the export's is {ours}")
    return reference_logits(checkpoint, windows)


def reference_logits(checkpoint: Checkpoint, windows: Tensor) -> Iterator[Tensor]:
    config = checkpoint.config
    runs = [StagedRun(Ops(config), window.unsqueeze(0)) for window in windows]
    for stage in progress(checkpoint.stages(), "running the reference", config.layers + 2):
        if stage.name != "head":
            for run in runs:
                run.advance(stage)
    return (run.qwen.head(stage.weights, run.stream)[0] for run in runs)


def score(
    logits_of: Callable[[list[int]], Floats], windows: Tensor, original: Iterator[Tensor] | None
) -> dict[str, float]:
    """Figures over each window's second half, where every position has some context."""
    scored = slice(windows.shape[1] // 2, -1)
    totals = dict.fromkeys(
        ["perplexity", *(["reference_perplexity", "kl", "top_token_agreement"] if original else [])], 0.0
    )
    for window in progress(windows, "scoring", len(windows)):
        logits, targets = torch.from_numpy(logits_of(window.tolist())[scored]), window[scored.start + 1 :]
        totals["perplexity"] += float(F.cross_entropy(logits, targets))
        if original is not None:
            reference = next(original)[scored]
            kl, agrees = divergence(reference, logits)
            totals["reference_perplexity"] += float(F.cross_entropy(reference, targets))
            totals["kl"] += float(kl.mean())
            totals["top_token_agreement"] += float(agrees.float().mean())
    means = {name: total / len(windows) for name, total in totals.items()}
    figures = {name: math.exp(mean) if name.endswith("perplexity") else mean for name, mean in means.items()}
    return {"tokens": windows[:, scored].numel()} | figures
