"""An adapter for one export, to load at run time: export-onnx ADAPTER out.adapter --for out.onnx"""

import base64
import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from qwen_export.progress import say
from qwen_export.quantize.rotation import rotate_factors
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.factors import Factors, check_unmerged, factors_of, products
from qwen_export.read.tensors import MTP, VISION
from qwen_export.verify.adapter import check_logits, check_matrices
from qwen_export.write import bundle
from qwen_export.write.adapter_body import adapter_body, factor_type
from qwen_runtime.errors import InputError
from qwen_runtime.format.adapter_file import encode_adapter
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.integrity import weights_id
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.runners.native.one_node import PRODUCTS
from qwen_runtime.runners.native.runner import NativeRunner


def convert_adapter(
    source: str, adapter: str | None, revision: str | None, out: Path, export: Path, max_kl: float, verify: bool
) -> None:
    if out.suffix != ".adapter" or out.is_dir():
        raise InputError(f"{out}: with --for, the output must be a file whose name ends in .adapter")
    metadata = _read_export(export := find_graph(export))
    kept = [part for part, is_kept in ((MTP, metadata.mtp_head_graph), (VISION, metadata.vision)) if is_kept]
    merged = Checkpoint(source, revision, adapter, Task.GENERATE, kept=kept)
    if (yarn := metadata.origin.get("yarn")) and merged.config.rope.kind != "yarn":  # from --yarn
        merged = Checkpoint(source, revision, adapter, Task.GENERATE, yarn, kept)
    if merged.adapter_folder is None:
        raise InputError(f"{source}: is no adapter; with --for, give an adapter's folder, or its base and --adapter")
    check_unmerged(merged)
    nodes = onnx.load_from_string(base64.b64decode(metadata.native_graph)).graph.node
    _check_shapes(merged, export, [node for node in nodes if node.op_type.encode() in PRODUCTS])
    _mention_own_text_files(merged, metadata)
    rotated = any(node.op_type == "FloatProduct" for node in nodes)  # only a rotated model has that last matrix
    body = adapter_body(list(_factors(merged, rotated)), factor_type(metadata))
    base = weights_id(export, metadata)
    with bundle.staging(out) as folder:
        (staged := folder / "adapter").write_bytes(encode_adapter(body, base, {}))
        if verify:
            say("verifying")
            figures = check_logits(staged, export, metadata, merged, max_kl)
            figures["matrix_error"] = check_matrices(body, factor_type(metadata), merged, rotated)
            say(
                f"every matrix's change is within {figures['matrix_error']:.1e}; KL from the merged model "
                f"{figures['kl']:.3g}, against {figures['kl_without']:.3g} without the adapter"
            )
            rounded = {name: float(f"{figure:.3g}") for name, figure in figures.items()}
            staged.write_bytes(encode_adapter(body, base, rounded))
        bundle.flush_to_disk(staged)
        os.replace(staged, out)
    say(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB{'' if verify else ', not verified'})")


def _read_export(path: Path) -> Metadata:
    metadata = read_metadata(path)
    check_data_file(path, metadata)
    if metadata.task != Task.GENERATE:
        raise InputError(f"{path}: was made to {metadata.task}, and adapters load only on models that generate")
    if metadata.origin.get("adapter"):
        raise InputError(f"{path}: has an adapter merged in; export the base by itself")
    if reason := NativeRunner.why_not(path, metadata, "cpu"):
        raise InputError(f"{path}: adapters run only on the native kernels, but {reason}")
    return metadata


def _check_shapes(merged: Checkpoint, export: Path, nodes: list[onnx.NodeProto]) -> None:
    config, sizes = merged.config, [{each.name: each.i for each in node.attribute} for node in nodes]
    shapes = [entry.shape for layer in range(config.layers) for entry in products(config, layer).values()]
    if shapes != [(each["rows"], each["columns"]) for each in sizes]:
        raise InputError(f"{export}: was not exported from the adapter's base, {merged.folder}: their shapes differ")


def _mention_own_text_files(merged: Checkpoint, export: Metadata) -> None:
    own = read_assets(merged.folder, merged.config, merged.adapter_folder, None)
    if own.chat_template != export.chat_template:
        say("the adapter's chat template differs from the export's, which is the one that will be used")


def _factors(merged: Checkpoint, rotated: bool) -> Iterator[Factors | None]:
    config, base = merged.config, merged.without_adapter()
    for layer in range(config.layers):
        stage = base.layer(layer)
        for name, entry in products(config, layer).items():
            factors = factors_of(merged, layer, entry)
            yield Factors(*rotate_factors(name, *factors, stage, config)) if factors and rotated else factors
