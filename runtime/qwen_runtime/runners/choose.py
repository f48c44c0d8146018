"""Open the fastest runner that can do what was asked. Whatever none can do is refused here, by name."""

import logging
from dataclasses import replace
from pathlib import Path

from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.base import Ability, Runner
from qwen_runtime.runners.gpu.runner import GpuRunner
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native.runner import NativeRunner
from qwen_runtime.runners.stock.runner import StockRunner

RUNNERS: tuple[type[Runner], ...] = (GpuRunner, NativeRunner, StockRunner)  # the fastest first
KERNELS = ("auto", *(kind.kernels for kind in RUNNERS))
DEVICES = tuple(sorted({device for kind in RUNNERS for device in kind.devices}))

_log = logging.getLogger("qwen_runtime")


def open_runner(path: Path, metadata: Metadata, asked: Loading) -> Runner:
    asked = replace(asked, device=asked.device or metadata.device)
    for name, known in (("kernels", KERNELS), ("device", DEVICES)):
        if getattr(asked, name) not in known:
            raise InputError(f"{name} must be one of {', '.join(known)}, not {getattr(asked, name)!r:.60}")
    needs = {need for need in (Ability.DRAFT, Ability.ADAPTERS, Ability.CACHE_DIR) if getattr(asked, need)}
    needs |= {Ability.COMPACT} if metadata.compact else set()
    passed_over: dict[type[Runner], str] = {}  # each with the reason
    for kind in RUNNERS:
        reason = _why_not(kind, path, metadata, asked, is_optional=asked.kernels == "auto" and not needs)
        if not reason:
            _refuse_the_rest(kind, path, metadata, needs, asked.cache_type, passed_over)
            try:
                leaves_head = not asked.draft and metadata.mtp_head_graph and Ability.MTP_HEAD not in kind.abilities
                runner = kind(path, metadata, replace(asked, share=1) if leaves_head else asked)
            except QwenOnnxError as error:  # a graph from a later release may have an operator that ours lack
                if isinstance(error, InputError) or asked.device != "cpu" or kind is RUNNERS[-1]:
                    raise
                reason = str(error)
            else:
                _mention_faster(kind, metadata, asked, passed_over)
                return runner
        if asked.kernels == kind.kernels:
            raise InputError(f"{path}: cannot run on the {kind.kernels} kernels: {reason}")
        passed_over[kind] = reason
    likeliest = next(kind for kind in passed_over if asked.device in kind.devices and kind.is_meant_for(metadata))
    raise InputError(f"{path}: {passed_over[likeliest]}")


def _why_not(kind: type[Runner], path: Path, metadata: Metadata, asked: Loading, is_optional: bool) -> str:
    if asked.kernels not in ("auto", kind.kernels):
        return f"{asked.kernels} kernels were asked for"
    if asked.device not in kind.devices:
        return f"they run on {' and '.join(kind.devices)} only"
    return kind.why_not(path, metadata, str(asked.device), is_optional)


def _refuse_the_rest(
    kind: type[Runner],
    path: Path,
    metadata: Metadata,
    needs: set[Ability],
    cache_type: str | None,
    passed_over: dict[type[Runner], str],
) -> None:
    able, reason = NativeRunner, passed_over.get(NativeRunner, "they were not chosen")  # it can do everything
    if lacking := needs - kind.abilities:
        raise InputError(f"{path}: {min(lacking)} can run only on the {able.kernels} kernels, but {reason}")
    if cache_type and cache_type not in kind.cache_types(metadata):
        raise InputError(
            f"on {kind.kernels} kernels this file's cache is {kind.cache_types(metadata)[0]}; "
            f"{cache_type} needs the {able.kernels} ones, but {reason}"
        )


def _mention_faster(
    kind: type[Runner], metadata: Metadata, asked: Loading, passed_over: dict[type[Runner], str]
) -> None:
    for faster, reason in passed_over.items():
        if asked.kernels == "auto" and asked.device in faster.devices and faster.is_meant_for(metadata):
            _log.warning("running on %s kernels, and not the faster %s ones: %s", kind.kernels, faster.kernels, reason)
