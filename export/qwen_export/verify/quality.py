"""How far one model's predictions are from another's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.ops.base import Ops, Residual
from qwen_export.model.staged import StagedRun
from qwen_export.progress import progress
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import Passage
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.runners.base import Floats


def divergence(original: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Per position: KL(original, logits) in nats, and whether the top tokens agree."""
    target, other = original.log_softmax(-1), logits.log_softmax(-1)
    kl = (target.exp() * (target - other)).sum(-1, dtype=torch.float64)
    return kl, original.argmax(-1) == logits.argmax(-1)


def cut_windows(ids: list[int], size: int, count: int) -> list[Passage]:
    """The first whole windows. A text shorter than one window is one window."""
    size = min(size, len(ids))
    return [second_half(ids[start : start + size]) for start in range(0, min(count, len(ids) // size) * size, size)]


def second_half(window: list[int]) -> Passage:
    """There, every position has some context."""
    return Passage(window, len(window) // 2 + 1)


def from_all_logits(logits_of: Callable[[list[int]], Floats]) -> Callable[[Passage], Floats]:
    return lambda passage: logits_of(passage.ids)[passage.start - 1 : -1]


def original_logits(source: str, passages: Sequence[Passage], export: Metadata) -> Iterator[Tensor]:
    """The checkpoint's float32 logits, passage by passage, with one layer in memory at a time."""
    checkpoint = Checkpoint(source, task=Task.GENERATE)
    config = checkpoint.config
    for name in ("layers", "hidden_size", "kv_heads", "head_dim", "vocab_size"):
        if (theirs := getattr(config, name)) != (ours := getattr(export, name)):
            raise InputError(f"{source}: another model: its {name} is {theirs}, and the export's is {ours}")
    return reference_logits(checkpoint, passages)


def reference_logits(checkpoint: Checkpoint, passages: Sequence[Passage]) -> Iterator[Tensor]:
    config = checkpoint.config
    runs = [StagedRun(Ops(config), torch.tensor([passage.ids])) for passage in passages]
    for stage in progress(checkpoint.stages(), "running the reference", config.layers + 2):
        if stage.name != "head":
            for run in runs:
                run.advance(stage)

    def scored(run: StagedRun, passage: Passage) -> Tensor:
        stream = Residual(*(part[:, passage.start - 1 : -1] for part in run.stream if part is not None))
        return run.qwen.head(stage.weights, stream)[0]

    return map(scored, runs, passages)


def score(
    predict: Callable[[Passage], Floats], passages: Sequence[Passage], original: Iterator[Tensor] | None
) -> dict[str, float]:
    """Each figure is over all the tokens that are scored."""
    totals: dict[str, float] = defaultdict(float)
    for passage in progress(passages, "scoring", len(passages)):
        logits, targets = torch.from_numpy(predict(passage)), torch.tensor(passage.ids[passage.start :])
        totals["perplexity"] += float(F.cross_entropy(logits, targets, reduction="sum"))
        if original is not None:
            reference = next(original)
            kl, agrees = divergence(reference, logits)
            totals["reference_perplexity"] += float(F.cross_entropy(reference, targets, reduction="sum"))
            totals["kl"] += float(kl.sum())
            totals["top_token_agreement"] += float(agrees.sum())
    tokens = sum(len(passage.ids) - passage.start for passage in passages)
    means = {name: total / tokens for name, total in totals.items()}
    figures = {name: math.exp(mean) if name.endswith("perplexity") else mean for name, mean in means.items()}
    return {"tokens": tokens} | figures
