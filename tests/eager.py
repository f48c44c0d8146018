"""Our torch definition, run with its explicit past keys and values."""

import torch

from qwen_export.model.ops.base import Cache, Ops
from qwen_export.model.qwen import Qwen
from qwen_export.read.checkpoint import Checkpoint


def eager_logits(source, chunks):
    checkpoint = Checkpoint(str(source))
    config = checkpoint.config
    weights = {stage.name: stage.weights for stage in checkpoint.stages()}
    empty = torch.zeros(1, config.kv_heads, 0, config.head_dim)
    past, total, rows = [Cache(empty, empty)] * config.layers, 0, []
    for chunk in chunks:
        total += len(chunk)
        mask, keep = torch.ones(1, total, dtype=torch.int64), torch.tensor(len(chunk))
        ids, ops = torch.tensor([chunk]), Ops(config)
        logits, past = Qwen(config, ops).forward(weights, ids, ops.place(ids, mask), keep, past)
        rows.append(logits[0])
    return torch.cat(rows).numpy()
