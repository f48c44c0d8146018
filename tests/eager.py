"""Our torch definition, run with its explicit past keys and values."""

import torch

from qwen_export.model.ops.base import Ops, blank_past
from qwen_export.model.qwen import Qwen
from qwen_export.read.checkpoint import Checkpoint


def eager_logits(source, chunks):
    checkpoint = Checkpoint(str(source))
    config = checkpoint.config
    weights = {stage.name: stage.weights for stage in checkpoint.stages()}
    past, total, rows = [blank_past(config, layer, 1) for layer in range(config.layers)], 0, []
    for chunk in chunks:
        total += len(chunk)
        mask, keep = torch.ones(1, total, dtype=torch.int64), torch.tensor(len(chunk))
        ids, ops = torch.tensor([chunk]), Ops(config)
        logits, past = Qwen(config, ops).forward(weights, ids, ops.place(ids, mask, keep), past)
        rows.append(logits[0])
    return torch.cat(rows).numpy()
