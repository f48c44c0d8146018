"""An adapter's change to each of the definition's matrices, as two factors and unmerged."""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.table import Entry, layer_table
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.merged import Sum
from qwen_export.read.tensors import same_values
from qwen_runtime.errors import InputError

_PRODUCTS = ("qkv", "mixed", "out", "gate_up", "down")  # in the order in which a layer runs those that it has


class Factors(NamedTuple):
    up: Tensor  # [rows, rank]
    down: Tensor  # [rank, columns]


def products(config: Config, layer: int) -> dict[str, Entry]:
    table = layer_table(config, layer)
    return {name: table[name] for name in _PRODUCTS if name in table}


def check_unmerged(merged: Checkpoint) -> None:
    """Refuses all but plain LoRA on those matrices."""
    base, config = merged.without_adapter().entries, merged.config
    entries = [(layer, entry) for layer in range(config.layers) for entry in products(config, layer).values()]
    allowed = {f"layers.{layer}.{part}" for layer, entry in entries for part in entry.parts}
    for name, header in merged.entries.items():
        if name in allowed and isinstance(header, Sum) and header.base == base[name]:
            continue
        if name not in base or not same_values(header, base[name]):  # peft saves some tables that it has not trained
            raise InputError(
                f"{header.file}: {header.key} changes {name} in a way that can only be merged, as DoRA, biases, token "
                "tables, routers and routed experts do; export it without --for"
            )


def factors_of(merged: Checkpoint, layer: int, entry: Entry) -> Factors | None:
    """Each part of a joined matrix has ranks of its own, and zeros in the others'."""
    headers = [merged.entries[f"layers.{layer}.{part}"] for part in entry.parts]
    if not (sums := [header for header in headers if isinstance(header, Sum)]):
        return None
    ups = [
        header.up.load() * header.scale if isinstance(header, Sum) else torch.empty(header.shape[0], 0)
        for header in headers
    ]
    up = entry.join(list(torch.block_diag(*ups).split([len(each) for each in ups])))
    return Factors(up, torch.cat([header.down.load() for header in sums]))
