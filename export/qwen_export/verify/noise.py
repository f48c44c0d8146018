"""How far two sound float32 passes over one model may differ.

A trained model magnifies rounding. Qwen2.5's key biases are in the hundreds, so its attention scores are small
differences of huge numbers. The limit therefore follows what float32 costs this model, measured against float64.
"""

import torch

from qwen_export.read.checkpoint import Checkpoint
from qwen_export.verify import limits
from qwen_export.verify.errors import worst_error
from qwen_export.verify.original import Original, run_original


def exact_limit(checkpoint: Checkpoint, original: Original) -> float:
    wide = run_original(checkpoint, original.ids, original.image, torch.float64, original.routes)
    pairs = [(rows, wide.outputs[name]) for name, rows in original.outputs.items()] + [(original.logits, wide.logits)]
    noise = max(worst_error(narrow.numpy(), exact.float().numpy()) for narrow, exact in pairs)
    return min(max(limits.EXACT_TOLERANCE, limits.NOISE_MULTIPLE * noise), limits.WIDEST_EXACT_TOLERANCE)
