"""Write one runnable export into a folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor

from qwen_export.model import rope
from qwen_export.model.config import Config
from qwen_export.model.weights import Stage
from qwen_export.progress import progress, say
from qwen_export.quantize.mtp import convert_mtp
from qwen_export.quantize.plan import Converter
from qwen_export.quantize.tower import round_tower, transform_tower
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head, mtp_stages
from qwen_export.read.tower import TowerReader
from qwen_export.recipe import Recipe
from qwen_export.verify.gate import Gate
from qwen_export.verify.gpu_probe import GpuProbe
from qwen_export.write import bundle, compact
from qwen_export.write.datafile import DataWriter
from qwen_export.write.decoder_graph import build_graph
from qwen_export.write.gpu_graph import gpu_entries
from qwen_export.write.native_graph import AllStored, OffsetOf, mtp_entries, native_entries, why_stock_only
from qwen_export.write.tower_graph import tower_entries
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.integrity import single_file_id
from qwen_runtime.format.modelfile import graph_extent, initializer_offsets, map_file


def write_sampler(checkpoint: Checkpoint, metadata: Metadata, folder: Path) -> Path:
    """An int8 export, to write sample text with: nearly the original model, and quick to write and to run."""
    config = checkpoint.config
    graph = "portable" if config.head_dim % 16 or config.rotary_dim % 16 else "fused"
    folder.mkdir()
    # A 16-bit cache is not yet known to be safe for this model.
    write_staged(
        checkpoint, Recipe("int8", graph=graph, gpu=False), replace(metadata, native_cache_type="fp32"), folder
    )
    return folder / bundle.STAGED_GRAPH


def write_staged(
    checkpoint: Checkpoint,
    recipe: Recipe,
    metadata: Metadata,
    folder: Path,
    calibration_ids: Tensor | None = None,
    gates: Sequence[Gate] = (),
) -> tuple[ir.Model, Metadata]:
    """Write a runnable export into the staging folder."""
    config = checkpoint.config if recipe.images else replace(checkpoint.config, vision=None)
    probe = GpuProbe(config, metadata, recipe.dtype) if "gpu" in recipe.carried_graphs else None
    followers: list[Gate | GpuProbe] = [*gates, probe] if probe else [*gates]
    with ExitStack() as files:
        writers = {
            name: DataWriter(
                files.enter_context((folder / name).open("wb")), recipe, checkpoint.tied, name == compact.DATA
            )
            for name in ([bundle.STAGED_DATA, compact.DATA] if recipe.compact else [bundle.STAGED_DATA])
        }
        for stage in chain(
            _decoder_stages(checkpoint, recipe, calibration_ids, followers), _other_stages(checkpoint, recipe)
        ):
            for writer in writers.values():
                writer.add(stage)
            del stage  # or it would live on while the next is read
        endings = {name: writer.finish() for name, writer in writers.items()}
    say("building the graph")
    stored = writers[bundle.STAGED_DATA].stored
    decoder = {name: stage for name, stage in stored.items() if not name.startswith(("mtp.", "vision."))}
    model = build_graph(config, recipe, decoder, bundle.STAGED_DATA)
    metadata = replace(
        metadata,
        cache_type=str(recipe.dtype).removeprefix("torch."),
        precision=recipe.precision,
        device=recipe.device,
        graph=recipe.graph,
        native_cache_type="fp32" if recipe.exact else metadata.native_cache_type,
        gpu_probe=probe.entry() if probe else {},
        stock_only=why_stock_only(config, recipe),
    )
    path = folder / bundle.STAGED_GRAPH
    if recipe.single_file:
        ir.external_data.set_base_dir(model.graph, folder)
        ir.external_data.load_to_model(model)
        bundle.save_graph(model, metadata, path)  # the metadata follows the graph, so the weights will stay put
        with map_file(path) as buffer:
            offsets, (_, end) = initializer_offsets(buffer), graph_extent(buffer)
        metadata = replace(metadata, graph_end=end, data_id=single_file_id(path))
        metadata = replace(metadata, **_carried_graphs(config, recipe, stored, lambda extent: offsets[extent.name]))
    else:
        by_file = {}
        for name, (size, digest) in endings.items():
            graphs = _carried_graphs(config, recipe, writers[name].stored, lambda extent: extent.offset)
            by_file[name] = replace(metadata, data_file=name, data_bytes=size, data_id=digest, **graphs)
        if recipe.compact:
            compact.stage(folder, replace(by_file[compact.DATA], narrow=recipe.table_bits < 8))
        metadata = by_file[bundle.STAGED_DATA]
    bundle.save_graph(model, metadata, path)
    return model, metadata


def _decoder_stages(
    checkpoint: Checkpoint, recipe: Recipe, calibration_ids: Tensor | None, followers: Sequence[Gate | GpuProbe]
) -> Iterator[Stage]:
    config, converter = checkpoint.config, Converter(checkpoint, recipe, calibration_ids)
    label = f"{'calibrating' if recipe.calibrate else 'writing'} {recipe.precision} weights"
    if recipe.is_half:  # CUDA graph capture cannot build the tables step by step
        yield Stage("rope", rope.whole_tables(config.rope, config.rotary_dim, config.max_positions))
    for stage in progress(checkpoint.stages(), label, config.layers + 2):
        transformed = converter.transform(stage)
        del stage
        rounded = converter.round(transformed)
        for follower in followers:
            follower.follow(transformed, rounded)
        yield rounded
        del transformed, rounded


def _other_stages(checkpoint: Checkpoint, recipe: Recipe) -> Iterator[Stage]:
    if recipe.mtp:
        head = mtp_head(checkpoint)
        yield from convert_mtp(mtp_stages(head), head.config, recipe)
    if recipe.images:
        tower = TowerReader(checkpoint)
        yield from (round_tower(transform_tower(tower.stage(name), recipe), recipe) for name in tower.stage_names)


def _carried_graphs(config: Config, recipe: Recipe, stored: AllStored, offset_of: OffsetOf) -> dict[str, Any]:
    """The metadata's entries for each graph that the recipe lists, over one file of weights."""
    makers = {"native": native_entries, "mtp": mtp_entries, "tower": tower_entries, "gpu": gpu_entries}
    entries: dict[str, Any] = {}
    for name in recipe.carried_graphs:
        entries |= makers[name](config, recipe, stored, offset_of)
    return entries
