"""The export from end to end: read, convert, write, verify, publish."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qwen_export import bundle
from qwen_export.assets import read_assets
from qwen_export.checkpoint import Checkpoint
from qwen_export.datafile import DataWriter
from qwen_export.graph import build_graph
from qwen_export.progress import progress, say
from qwen_export.quantize.plan import Converter
from qwen_export.recipe import Recipe
from qwen_export.verify import Gate, summary
from qwen_runtime.contract import Metadata
from qwen_runtime.errors import InputError


def export(source: str, out: Path, recipe: Recipe, verify: bool = True, verbose: bool = False) -> None:
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"{out}: the output must be a file whose name ends in .onnx")
    checkpoint = Checkpoint(source)
    recipe.check(checkpoint.config)
    metadata = replace(
        read_assets(checkpoint.folder, checkpoint.config),
        cache_type=str(recipe.dtype).removeprefix("torch."),
        precision=recipe.precision,
        device=recipe.device,
        graph=recipe.graph,
    )
    gate = Gate(checkpoint.config, recipe, metadata) if verify else None
    with bundle.staging(out) as folder:
        model, metadata = _write(checkpoint, recipe, metadata, Converter(recipe), folder, gate)
        if gate is not None:
            say("verifying")
            metadata = replace(metadata, verification=gate.check(folder / bundle.STAGED_GRAPH, metadata, verbose))
            say(summary(metadata.verification))
        bundle.publish(model, metadata, folder, out)
    say(f"wrote {out} ({metadata.data_bytes / 1e6:.0f} MB of weights{'' if verify else ', not verified'})")


def _write(
    checkpoint: Checkpoint, recipe: Recipe, metadata: Metadata, converter: Converter, folder: Path, gate: Gate | None
) -> tuple[ir.Model, Metadata]:
    """Write a runnable export into the staging folder."""
    config = checkpoint.config
    with (folder / bundle.STAGED_DATA).open("wb") as file:
        writer = DataWriter(file, recipe, checkpoint.tied)
        for stage in progress(checkpoint.stages(), f"writing {recipe.precision} weights", config.layers + 2):
            converted = converter.convert(stage)
            if gate is not None:
                gate.follow(stage, converted)
            writer.add(converted)
            del stage, converted  # or they would live on while the next is read
        size, digest = writer.finish()
    say("building the graph")
    model = build_graph(config, recipe, writer.stored, bundle.STAGED_DATA)
    metadata = replace(metadata, data_bytes=size, data_id=digest)
    return model, bundle.save_graph(model, metadata, folder / bundle.STAGED_GRAPH, bundle.STAGED_DATA)
