"""Write one runnable export into a folder."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.weights import Stage
from qwen_export.progress import progress, say
from qwen_export.quantize.mtp import convert_mtp
from qwen_export.quantize.plan import Converter
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head, mtp_stages
from qwen_export.recipe import Recipe
from qwen_export.verify.gate import Gate
from qwen_export.write import bundle, compact
from qwen_export.write.datafile import DataWriter
from qwen_export.write.graph import build_graph
from qwen_export.write.native_graph import native_graphs, why_stock_only
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.integrity import single_file_id
from qwen_runtime.format.modelfile import graph_extent, initializer_offsets, map_file


def write_sampler(checkpoint: Checkpoint, metadata: Metadata, folder: Path) -> Path:
    """An int8 export, to write sample text with: nearly the original model, and quick to write and to run."""
    config = checkpoint.config
    graph = "portable" if config.head_dim % 16 or config.rotary_dim % 16 else "fused"
    folder.mkdir()
    # A 16-bit cache is not yet known to be safe for this model.
    write_staged(checkpoint, Recipe("int8", graph=graph), replace(metadata, native_cache_type="fp32"), folder)
    return folder / bundle.STAGED_GRAPH


def write_staged(
    checkpoint: Checkpoint,
    recipe: Recipe,
    metadata: Metadata,
    folder: Path,
    calibration_ids: Tensor | None = None,
    gate: Gate | None = None,
) -> tuple[ir.Model, Metadata]:
    """Write a runnable export into the staging folder."""
    config, converter = checkpoint.config, Converter(checkpoint, recipe, calibration_ids)
    label = f"{'calibrating' if recipe.calibrate else 'writing'} {recipe.precision} weights"
    with ExitStack() as files:
        writer = DataWriter(files.enter_context((folder / bundle.STAGED_DATA).open("wb")), recipe, checkpoint.tied)
        writers = [writer]
        if recipe.compact:
            file = files.enter_context((folder / compact.DATA).open("wb"))
            writers.append(DataWriter(file, recipe, checkpoint.tied, compact=True))
        if recipe.activations != "fp32":  # CUDA graph capture cannot build the tables step by step
            writer.add(Stage("rope", rope.whole_tables(config.rope, config.rotary_dim, config.max_positions)))
        for stage in progress(checkpoint.stages(), label, config.layers + 2):
            transformed = converter.transform(stage)
            del stage
            rounded = converter.round(transformed)
            if gate is not None:
                gate.follow(transformed, rounded)
            for each in writers:
                each.add(rounded)
            del transformed, rounded  # or they would live on while the next is read
        model_only = dict(writer.stored)
        if recipe.mtp:
            head = mtp_head(checkpoint)
            for stage, each in product(convert_mtp(mtp_stages(head), head.config, recipe.rotated), writers):
                each.add(stage)
        size, digest = writer.finish()
        for twin in writers[1:]:
            twin_size, twin_id = twin.finish()
            native = native_graphs(config, twin.stored, lambda extent: extent.offset)
            compact.stage(folder, replace(metadata, data_bytes=twin_size, data_id=twin_id, **native))
    say("building the graph")
    model = build_graph(config, recipe, model_only, bundle.STAGED_DATA)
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
    if recipe.single_file:
        bundle.save_graph(model, metadata, path)  # the metadata follows the graph, so the weights will stay put
        with map_file(path) as buffer:
            offsets, (_, end) = initializer_offsets(buffer), graph_extent(buffer)
        metadata = replace(metadata, graph_end=end, data_id=single_file_id(path))
        if not metadata.stock_only:
            metadata = replace(metadata, **native_graphs(config, writer.stored, lambda extent: offsets[extent.name]))
    elif not metadata.stock_only:
        metadata = replace(metadata, **native_graphs(config, writer.stored, lambda extent: extent.offset))
    bundle.save_graph(model, metadata, path)
    return model, metadata
