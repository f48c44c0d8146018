"""export-onnx"""

import os
import signal
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from qwen_export.verify.limits import DEFAULT_MAX_KL
from qwen_runtime.cli.common import PATH, Command, refuse_together, topic
from qwen_runtime.format.contract import Task
from qwen_runtime.system.machine import usable_cores, using_cores

_source = topic("Source")
_numbers = topic("Precision")
_target = topic("Target")
_gate = topic("Verification")


@click.command("export-onnx", cls=Command)
@click.argument("source", type=click.Path(readable=False))
@click.argument("out", type=PATH, metavar="OUT.onnx")
@_source("--revision", metavar="R", help="a branch, tag or commit of a hub id")
@_source("--adapter", "adapters", multiple=True, metavar="SOURCE", help="one PEFT LoRA adapter to merge in")
@_source("--for", "base", type=PATH, metavar="MODEL.onnx", help="convert an adapter, to load on this export")
@_source("--images", is_flag=True, help="keep the vision tower of Qwen3.5 and Qwen3-VL")
@_source("--mtp", is_flag=True, help="keep the head of Qwen3.5 and Qwen3-Next that drafts tokens")
@_source("--task", type=click.Choice(Task, case_sensitive=False), help="default: what the checkpoint says")
@_source("--chat-template", type=PATH, metavar="FILE", help="Jinja, in place of the checkpoint's")
@_source("--yarn", type=float, metavar="FACTOR", help="make the context this many times as long, by YaRN")
@_numbers(
    "--precision",
    type=click.Choice(["fp32", "int8", "int6", "int5", "int4", "auto", "fp16", "bf16"]),
    help="of the weights; auto needs --max-kl; default: fp32, bf16 for cuda, or a quantized source's own",
)
@_numbers("--activations", type=click.Choice(["bf16", "fp16"]), help="for int8 and int4 on cuda; default: bf16")
@_numbers(
    "--calibration",
    type=PATH,
    metavar="FILE",
    help="text to calibrate 4 to 6 bits on; default: the model writes its own",
)
@_numbers("--quick-calibration", is_flag=True, help="calibrate in under half the time, and lose more")
@_numbers("--no-calibration", is_flag=True, help="round to nearest: quick, but worse")
@_target(
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="cuda writes a 16-bit graph, for other hosts"
)
@_target("--graph", type=click.Choice(["fused", "portable"]), default="fused", help="portable: standard ONNX only")
@_target("--single-file", is_flag=True, help="put the weights inside OUT.onnx (under 2 GiB)")
@_target("--compact", is_flag=True, help="store weights at their true width: smaller, and for the native kernels alone")
@_target(
    "--layout",
    type=click.Choice(["file", "hub"]),
    default="file",
    help="hub: OUT is a folder for genai and transformers.js",
)
@_gate("--max-kl", type=float, metavar="X", help=f"refuse a KL from the original above X; default: {DEFAULT_MAX_KL:g}")
@_gate("--no-verify", is_flag=True, help="skip the comparison with the checkpoint")
@_gate("--no-prediction-check", is_flag=True, help="accept a trained model that cannot predict English")
@_gate("-v", "--verbose", is_flag=True, help="print the error layer by layer")
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="default: OMP_NUM_THREADS, or all cores")
def _command(
    source: str,
    out: Path,
    revision: str | None,
    adapters: tuple[str, ...],
    base: Path | None,
    images: bool,
    mtp: bool,
    task: Task | None,
    chat_template: Path | None,
    yarn: float | None,
    precision: str | None,
    activations: str | None,
    calibration: Path | None,
    quick_calibration: bool,
    no_calibration: bool,
    device: str,
    graph: str,
    single_file: bool,
    compact: bool,
    layout: str,
    max_kl: float | None,
    no_verify: bool,
    no_prediction_check: bool,
    verbose: bool,
    threads: int | None,
) -> None:
    """Export a Qwen or Llama checkpoint to a verified ONNX file.

    SOURCE is a file of weights, a checkpoint's or adapter's folder, a GGUF, or a hub id, perhaps with :FILE.gguf.
    The weights go in OUT.onnx.data.
    """
    refuse_together({"--calibration": calibration, "--no-calibration": no_calibration or None})
    refuse_together({"--quick-calibration": quick_calibration or None, "--no-calibration": no_calibration or None})
    refuse_together({"--max-kl": max_kl, "--no-verify": no_verify or None})
    if len(set(adapters)) > 1:
        raise click.UsageError("--adapter takes one adapter; combine several first, with peft's add_weighted_adapter")
    if max_kl is not None and not max_kl > 0:
        raise click.UsageError(f"--max-kl must be above 0, not {max_kl:g}")
    if yarn is not None and not 1 < yarn <= 1024:
        raise click.UsageError(f"--yarn must be above 1 and at most 1024, such as 4, not {yarn:g}")
    if precision == "auto" and max_kl is None:
        raise click.UsageError("--precision auto needs --max-kl, such as 0.05")
    if base is not None:
        _refuse_all_but({"source", "out", "base", "adapters", "revision", "max_kl", "no_verify", "threads"})
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages, which fault far less often
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    import torch

    from qwen_export.convert_adapter import convert_adapter
    from qwen_export.export import ExportJob, export
    from qwen_export.recipe import Recipe

    threads = threads or _default_threads()
    torch.set_num_threads(threads)
    device_type = "bf16" if device == "cuda" else "fp32"
    job = ExportJob(
        source,
        out,
        revision=revision,
        adapter=adapters[0] if adapters else None,
        task=task,
        chat_template=chat_template,
        yarn=yarn,
        precision_is_default=precision is None,
        may_calibrate=not no_calibration,
        verify=not no_verify,
        verbose=verbose,
        max_kl=max_kl or DEFAULT_MAX_KL,
        check_prediction=not no_prediction_check,
    )
    precision = precision or device_type
    recipe = Recipe(
        precision=precision,
        activations=activations or (device_type if precision not in ("fp32", "fp16", "bf16") else precision),
        device=device,
        graph=graph,
        layout=layout,
        single_file=single_file,
        compact=compact,
        mtp=mtp,
        images=images,
        calibrate=calibration is not None or (precision in ("int4", "int5", "int6", "auto") and not no_calibration),
        quick_calibration=quick_calibration,
        calibration_text=calibration,
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that no litter is left
    try:
        with using_cores(threads):
            if base is None:
                export(job, recipe)
            else:
                convert_adapter(source, job.adapter, revision, out, base, job.max_kl, job.verify)
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):  # how torch reports it
            raise MemoryError from error
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _refuse_all_but(names: set[str]) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        if flag.name not in names and context.get_parameter_source(str(flag.name)) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{flag.opts[0]} cannot go with --for, since the export has settled that")


def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # the rest is for nested regions
    return min(int(asked), usable_cores()) if asked.isdecimal() and int(asked) else usable_cores()


main = _command.run
