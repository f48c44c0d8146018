"""How long calibration will take, from its arithmetic and this processor's rate."""

import math
import time

import torch

from qwen_export.model.config import Config
from qwen_export.model.table import layer_table
from qwen_export.progress import say
from qwen_export.quantize.products import factor
from qwen_export.quantize.samples import LENGTH, SEQUENCES

# Operations for each weight: to round it, and for each token that reads it, in the first batch and in later ones.
_TO_ROUND, _FIRST_BATCH, _LATER_BATCH = 60_000, 12, 6
_LEAST_WORTH_SAYING = 10**12  # operations
_SIDE = 768


def say_how_long(config: Config, batches: int) -> None:
    weights = read = float(config.vocab_size * config.hidden_size)
    for layer in range(config.layers):
        experts = config.experts_at(layer)
        for name, entry in layer_table(config, layer).items():
            share = experts.active / experts.count if experts and name.startswith("experts.") else 1
            weights += math.prod(entry.shape)
            read += math.prod(entry.shape) * share
    operations = weights * _TO_ROUND + read * SEQUENCES * LENGTH * (_FIRST_BATCH + (batches - 1) * _LATER_BATCH)
    if operations >= _LEAST_WORTH_SAYING:
        minutes = math.ceil(operations / _operations_a_second() / 60)
        quicker = "; --quick-calibration takes under half of that" if batches > 1 else ""
        say(f"calibration will take roughly {minutes} min{quicker}")


def _operations_a_second() -> float:
    """Half of the work is in float32, and half in the type of rough products."""
    plain, seconds = torch.ones(_SIDE, _SIDE), []
    rough = factor(plain)
    for _ in range(3):
        started = time.perf_counter()
        torch.mm(plain, plain)
        torch.mm(rough, rough)
        seconds.append(time.perf_counter() - started)
    return 4 * _SIDE**3 / min(seconds)
