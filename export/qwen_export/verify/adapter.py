"""The gate for an adapter that is loaded at run time: it is held to the merged model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from qwen_export.quantize.rotation import rotate
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.factors import products
from qwen_export.verify import limits
from qwen_export.verify.errors import refuse
from qwen_export.verify.loss import loss_figures
from qwen_export.verify.original import run_original
from qwen_export.verify.probe import probe_ids, probe_loading
from qwen_export.write.adapter_body import change_in
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.parts.adapters import load_adapters
from qwen_runtime.runners.base import Kind, Span, check_finite
from qwen_runtime.runners.native.runner import NativeRunner

_FLOAT_NOISE = 1e-5  # of a matrix, from taking one rotated matrix from another
_SAME_BASE = 2, 0.01  # the export's KL from its base may be this multiple of what its own gate measured, and this more


def check_matrices(body: bytes, dtype: torch.dtype, merged: Checkpoint, rotated: bool) -> float:
    """Each stored change against the merged matrix less the base's, both converted whole. Returns the worst error."""
    worst = 0.0
    for number, (label, before, after) in enumerate(_matrices(merged, rotated)):
        wanted, change = after - before, change_in(body, number, dtype)
        error = float((wanted if change is None else change - wanted).norm())
        size = float(wanted.norm() + before.norm() * _FLOAT_NOISE / limits.ADAPTER_TOLERANCE)
        if not error <= size * limits.ADAPTER_TOLERANCE:
            refuse(f"the change to {label} is off by {error / size:.2g} (limit {limits.ADAPTER_TOLERANCE:g})")
        worst = max(worst, error / size)
    return worst


def check_logits(adapter: Path, path: Path, metadata: Metadata, merged: Checkpoint, max_kl: float) -> dict[str, float]:
    """With the adapter and without, in one step of the runtime."""
    ids, (pool, adapters) = probe_ids(metadata), load_adapters({"it": adapter}, path, metadata)
    runner, spans = NativeRunner(path, metadata, probe_loading(ids, adapter_pool=pool)), []
    for own in (None, adapters["it"]):
        claim = runner.cache.open(ids, len(ids))
        assert claim is not None
        spans.append(Span(Kind.PROMPT, runner.cache.place(claim), ids, len(ids), adapter=own))
    plain, adapted = (
        torch.stack([torch.from_numpy(row.logits()) for row in each.rows]) for each in runner.forward(spans)
    )
    check_finite(adapted.numpy())
    base, wanted = (run_original(each, ids).logits for each in (merged.without_adapter(), merged))
    figures = {
        name: loss_figures(Task.GENERATE, expected, actual)["kl"]
        for name, expected, actual in [("base_kl", base, plain), ("kl", wanted, adapted), ("kl_without", wanted, plain)]
    }
    measured = metadata.verification.get("native") or metadata.verification
    known = 0 if metadata.precision == "fp32" else measured.get("kl")
    if not figures["base_kl"] <= (max_kl if known is None else _SAME_BASE[0] * known + _SAME_BASE[1]):
        raise InputError(
            f"{path}: was not exported from the adapter's base, {merged.folder}: "
            f"its KL from that is {figures['base_kl']:.3g}"
        )
    if not figures["kl"] <= max_kl:
        refuse(f"with the adapter, the KL from the merged model is {figures['kl']:.3g}, and the limit is {max_kl:g}")
    return figures


def _matrices(merged: Checkpoint, rotated: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
    config = merged.config
    for layer in range(config.layers):
        stages = [each.layer(layer) for each in (merged.without_adapter(), merged)]
        before, after = (rotate(stage, config) if rotated else stage for stage in stages)
        for name in products(config, layer):
            yield f"{name} of layer {layer}", before.weights[name].float(), after.weights[name].float()
