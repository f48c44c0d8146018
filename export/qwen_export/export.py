"""The export from end to end: read, convert, write, verify, publish."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qwen_export import auto
from qwen_export.progress import say
from qwen_export.quantize import samples
from qwen_export.quantize.carry import carried_bits
from qwen_export.quantize.estimate import say_how_long
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head
from qwen_export.read.provenance import provenance
from qwen_export.read.tensors import MTP, VISION
from qwen_export.read.tower import TowerReader
from qwen_export.recipe import Recipe
from qwen_export.staging import write_sampler, write_staged
from qwen_export.verify.checks import Proof
from qwen_export.verify.limits import DEFAULT_MAX_KL
from qwen_export.verify.tower_widths import with_tower_widths
from qwen_export.verify.trace import check_gpu_graph_opens, check_opens
from qwen_export.write import bundle, compact, hub_layout
from qwen_export.write.native_graph import why_stock_only
from qwen_export.write.single_file import check_fits
from qwen_runtime import __version__
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import around_a_question, style_entry
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.runners.native import library


@dataclass(frozen=True)
class ExportJob:
    """What to export and how to check it. The recipe says what kind of file it becomes."""

    source: str
    out: Path
    revision: str | None = None
    adapter: str | None = None
    task: Task | None = None
    chat_template: Path | None = None
    yarn: float | None = None
    precision_is_default: bool = False
    may_calibrate: bool = True  # if the source decides the precision
    verify: bool = True
    verbose: bool = False
    max_kl: float = DEFAULT_MAX_KL
    check_prediction: bool = True


def export(job: ExportJob, recipe: Recipe) -> None:
    out, hub = job.out, recipe.layout == "hub"
    if not hub and (out.suffix != ".onnx" or out.is_dir()):
        raise InputError(f"{out}: the output must be a file whose name ends in .onnx")
    kept = [part for part, is_kept in ((MTP, recipe.mtp), (VISION, recipe.images)) if is_kept]
    checkpoint = Checkpoint(job.source, job.revision, job.adapter, job.task, job.yarn, kept)
    config = checkpoint.config
    recipe = _for_quantized_source(checkpoint, recipe, job)
    recipe.check(config)
    if (recipe.compact or recipe.mtp) and (reason := why_stock_only(config, recipe) or library.why_unusable()):
        raise InputError(f"{'--compact' if recipe.compact else '--mtp'} needs the native kernels, but {reason}")
    if recipe.mtp:
        mtp_head(checkpoint)  # refuse a missing one before any work
    tower = TowerReader(checkpoint) if recipe.images else None
    if tower and recipe.bits:
        recipe = with_tower_widths(tower, recipe)
        if recipe.float_tower_blocks:
            say(f"the tower's first {recipe.float_tower_blocks} blocks stay in floats, since 8 bits would spoil it")
    metadata = read_assets(checkpoint.folder, config, checkpoint.adapter_folder, job.chat_template)
    metadata = replace(metadata, user_turn=around_a_question(metadata), style=style_entry(metadata))
    metadata = replace(metadata, origin=_origin(checkpoint, recipe))
    if recipe.single_file:
        check_fits(checkpoint, recipe, metadata)
    if hub:
        hub_layout.check_folder(out, recipe, metadata)
    companions = hub_layout.companion_files(checkpoint.folders, config, recipe, metadata) if hub else {}
    graph_path = hub_layout.graph_path(out, recipe) if hub else out
    with bundle.staging(graph_path) as folder:
        model, metadata = _stage(job, checkpoint, recipe, metadata, folder)
        data_name = graph_path.name + ("_data" if hub else ".data")
        others = {out / name: text for name, text in companions.items()}
        size = bundle.publish(model, metadata, folder, graph_path, data_name, others)
    purpose = "" if config.task == Task.GENERATE else f", to {config.task}"
    say(f"wrote {out} ({size / 1e6:.0f} MB{purpose}{'' if job.verify else ', not verified'})")


def _stage(
    job: ExportJob, checkpoint: Checkpoint, recipe: Recipe, assets: Metadata, folder: Path
) -> tuple[ir.Model, Metadata]:
    searching = recipe.precision == "auto"
    batches = 1 if recipe.quick_calibration else samples.BATCHES
    ids = samples.from_file(recipe.calibration_text, assets, batches) if recipe.calibration_text else None
    proof = Proof(checkpoint, assets, job.check_prediction, job.verbose) if job.verify else None
    # The search has a better measure of the loss than the gate's short passage.
    max_kl = max(job.max_kl, DEFAULT_MAX_KL) if searching else job.max_kl

    def write(recipe: Recipe, folder: Path) -> tuple[ir.Model, Metadata]:
        gates, checks = proof.checks(recipe, max_kl) if proof else ([], [check_opens])
        model, metadata = write_staged(checkpoint, recipe, assets, folder, ids, gates)
        for check in [*checks, check_gpu_graph_opens]:
            metadata = check(folder / bundle.STAGED_GRAPH, metadata)
        return compact.take_over(folder, metadata) if recipe.compact else (model, metadata)

    if recipe.calibrate and not searching:
        say_how_long(checkpoint.config, batches if ids is None else math.ceil(len(ids) / samples.SEQUENCES))
    if searching or (recipe.calibrate and ids is None):
        sampler = write_sampler(checkpoint, assets, folder / "sampler")
        if ids is None:
            ids = samples.with_surprises(samples.from_model(sampler, assets, range(batches)), assets)
        if searching:
            return auto.search(checkpoint, recipe, job.max_kl, ids, sampler, folder, write)
        bundle.discard(sampler.parent)
    return write(recipe, folder)


def _for_quantized_source(checkpoint: Checkpoint, recipe: Recipe, job: ExportJob) -> Recipe:
    if checkpoint.rounding is None:
        return recipe
    method, calibrated, uncalibrated, _ = checkpoint.rounding
    asks_calibration = recipe.calibrate or recipe.quick_calibration
    if job.precision_is_default and not asks_calibration and (bits := carried_bits(checkpoint)):
        say(f"the {method} codes carry over as they are, in {bits} bits")
        return replace(recipe, precision=f"int{bits}", carried=True)
    if job.precision_is_default:
        writes_its_text = job.may_calibrate and checkpoint.config.task == Task.GENERATE
        calibrates = recipe.calibrate or (writes_its_text and calibrated != "int8" and not recipe.is_half)
        precision = "int8" if recipe.is_half else calibrated if calibrates else uncalibrated
        recipe = replace(recipe, precision=precision, calibrate=calibrates)
    if recipe.bits:
        say(
            f"the {method} weights are dequantized and converted to {recipe.precision}, which rounds them twice; "
            "the model's original weights would give a better file"
        )
    return recipe


def _origin(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, object]:
    """It names no path or time, so that the same export gives the same bytes."""
    rounding = "carried over" if recipe.carried else "calibrated" if recipe.calibrate else "to nearest"
    origin = {
        "exporter": __version__,
        "family": checkpoint.config.family,
        **provenance(checkpoint.source, checkpoint.adapter_file),
        "yarn": checkpoint.config.rope.kind == "yarn" and checkpoint.config.rope.factor,
        "quantized_source": checkpoint.rounding and checkpoint.rounding.name,
        "rounding": recipe.bits and rounding,
    }
    return {key: value for key, value in origin.items() if value}
