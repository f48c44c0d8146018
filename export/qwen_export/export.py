"""The export from end to end: read, convert, write, verify, publish."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.weights import Stage
from qwen_export.progress import progress, say
from qwen_export.quantize import samples
from qwen_export.quantize.plan import Converter
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_export.verify.gate import Gate
from qwen_export.verify.limits import DEFAULT_MAX_KL
from qwen_export.verify.report import summary
from qwen_export.write import bundle, hub_layout
from qwen_export.write.datafile import DataWriter
from qwen_export.write.graph import build_graph
from qwen_export.write.native_graph import build_native_graph, why_stock_only
from qwen_export.write.single_file import check_fits
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import graph_extent, initializer_offsets, map_file

_SAMPLING_RECIPE = Recipe(precision="int8")  # nearly the original model, and quick to write and to run


def export(
    source: str,
    out: Path,
    recipe: Recipe,
    verify: bool = True,
    verbose: bool = False,
    max_kl: float = DEFAULT_MAX_KL,
    revision: str | None = None,
) -> None:
    hub = recipe.layout == "hub"
    if not hub and (out.suffix != ".onnx" or out.is_dir()):
        raise InputError(f"{out}: the output must be a file whose name ends in .onnx")
    checkpoint = Checkpoint(source, revision)
    config = checkpoint.config
    recipe.check(config)
    metadata = read_assets(checkpoint.folder, config)
    if recipe.single_file:
        check_fits(checkpoint, recipe, metadata)
    if hub:
        hub_layout.check_folder(out, recipe, metadata)
    companions = hub_layout.companion_files(checkpoint.folder, config, recipe, metadata) if hub else {}
    graph_path = hub_layout.graph_path(out, recipe) if hub else out
    calibration_ids = samples.from_file(recipe.calibration_text, metadata) if recipe.calibration_text else None

    gate = Gate(checkpoint, recipe, metadata, max_kl) if verify else None
    with bundle.staging(graph_path) as folder:
        if recipe.calibrate and calibration_ids is None:
            sampling_graph = "portable" if config.head_dim % 16 or config.rotary_dim % 16 else "fused"
            _write(checkpoint, replace(_SAMPLING_RECIPE, graph=sampling_graph), metadata, folder)
            calibration_ids = samples.from_model(folder / bundle.STAGED_GRAPH, metadata)
        model, metadata = _write(checkpoint, recipe, metadata, folder, calibration_ids, gate)
        if gate is not None:
            say("verifying")
            metadata = gate.check(folder / bundle.STAGED_GRAPH, metadata, verbose)
            say(summary(metadata.verification))
        data_name = graph_path.name + ("_data" if hub else ".data")
        others = {out / name: text for name, text in companions.items()}
        size = bundle.publish(model, metadata, folder, graph_path, data_name, others)
    say(f"wrote {out} ({size / 1e6:.0f} MB{'' if verify else ', not verified'})")
    if recipe.precision == "fp32" and recipe.graph == "fused":
        say("fp32 is exact but slow: --precision int8 is several times as fast, and int4 is faster still")


def _write(
    checkpoint: Checkpoint,
    recipe: Recipe,
    metadata: Metadata,
    folder: Path,
    calibration_ids: Tensor | None = None,
    gate: Gate | None = None,
) -> tuple[ir.Model, Metadata]:
    """Write a runnable export into the staging folder."""
    config, converter = checkpoint.config, Converter(checkpoint.config, recipe, calibration_ids)
    label = f"{'calibrating' if recipe.calibrate else 'writing'} {recipe.precision} weights"
    with (folder / bundle.STAGED_DATA).open("wb") as file:
        writer = DataWriter(file, recipe, checkpoint.tied)
        if recipe.activations != "fp32":  # CUDA graph capture cannot build the tables step by step
            writer.add(Stage("rope", rope.whole_tables(config.rope, config.rotary_dim, config.max_positions)))
        for stage in progress(checkpoint.stages(), label, config.layers + 2):
            transformed = converter.transform(stage)
            del stage
            rounded = converter.round(transformed)
            if gate is not None:
                gate.follow(transformed, rounded)
            writer.add(rounded)
            del transformed, rounded  # or they would live on while the next is read
        size, digest = writer.finish()
    say("building the graph")
    model = build_graph(config, recipe, writer.stored, bundle.STAGED_DATA)
    metadata = replace(
        metadata,
        cache_type=str(recipe.dtype).removeprefix("torch."),
        precision=recipe.precision,
        device=recipe.device,
        graph=recipe.graph,
        stock_only=why_stock_only(config, recipe),
    )
    if recipe.single_file:
        ir.external_data.set_base_dir(model.graph, folder)
        ir.external_data.load_to_model(model)
    else:
        metadata = replace(metadata, data_file=bundle.STAGED_DATA, data_bytes=size, data_id=digest)
    path = folder / bundle.STAGED_GRAPH
    if not metadata.stock_only and recipe.single_file:
        bundle.save_graph(model, metadata, path)  # the metadata follows the graph, so the weights will stay put
        with map_file(path) as buffer:
            offsets, (_, end) = initializer_offsets(buffer), graph_extent(buffer)
        native = build_native_graph(config, writer.stored, lambda extent: offsets[extent.name])
        metadata = replace(metadata, native_graph=native, graph_end=end)
    elif not metadata.stock_only:
        native = build_native_graph(config, writer.stored, lambda extent: extent.offset)
        metadata = replace(metadata, native_graph=native)
    bundle.save_graph(model, metadata, path)
    return model, metadata
