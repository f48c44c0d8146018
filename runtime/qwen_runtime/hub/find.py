"""From a path or a hub id to an export."""

import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import HUB_CONFIG
from qwen_runtime.format.modelfile import find_graph, read_metadata
from qwen_runtime.hub import kept
from qwen_runtime.hub.ids import Given, HubId, hub_id, local_path
from qwen_runtime.hub.kept import Found

if TYPE_CHECKING:
    from qwen_runtime.hub.remote import Repository

Exporter = Callable[[HubId, Path], None]  # writes the export of this commit there

_SETTINGS = ("config.json", "adapter_config.json")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")

_log = logging.getLogger("qwen_runtime")


def find_model(given: Given, exporter: Exporter | None = None) -> Found:
    """Downloads an export if need be. An id that was found before makes no request, unless it names a branch or tag."""
    if (asked := hub_id(given)) is None:
        path = local_path(given)
        return Found(path, str(path.absolute()))
    known = kept.recall(asked)
    if known and not asked.can_move:
        return known

    from qwen_runtime.hub.failures import UnreachableError
    from qwen_runtime.hub.remote import Repository

    try:
        repository = Repository(asked, or_cached=known is None)
    except UnreachableError:
        if known is None:
            raise
        _log.warning("%s: the hub is out of reach, so this is the copy that was fetched before", asked)
        return known
    pinned = asked._replace(revision=repository.commit)
    found = kept.recall(pinned) or Found(_fetch(repository, asked, pinned, exporter), str(pinned))
    kept.remember(pinned, found)
    kept.remember(asked, found)
    return found


def _fetch(repository: "Repository", asked: HubId, pinned: HubId, exporter: Exporter | None) -> Path:
    graphs = [file for file in repository.files if file.endswith(".onnx")]
    if asked.file in graphs and repository.is_export(asked.file):
        return _download(repository, asked, asked.file)
    if asked.file in _sources_in(repository):
        return _exported(repository, asked, pinned, exporter)
    exports = [file for file in graphs if repository.is_export(file)]
    if asked.file:
        files = exports or _sources_in(repository)
        choices = f"give {_spelt(asked, files)}" if files else f"give {asked._replace(file='')} alone"
        raise InputError(f"{asked}: no such file written by export-onnx; {choices}")
    if exports:
        return _download(repository, asked, _choose(repository, asked, exports))
    _check_checkpoint(repository, asked, bool(graphs))
    return _exported(repository, asked, pinned, exporter)


def _sources_in(repository: "Repository") -> list[str]:
    """The files that the exporter takes by name."""
    return [file for file in repository.files if file.endswith(".gguf")]


def _exported(repository: "Repository", asked: HubId, pinned: HubId, exporter: Exporter | None) -> Path:
    if not kept.is_whole(path := kept.export_path(pinned)):
        if exporter is None:
            name = shlex.quote(str(asked))
            raise InputError(
                f"{asked}: is a checkpoint, which is not exported yet; run `ort-generate {name} --prompt Hi` once, "
                f"which keeps an export for this id, or `export-onnx {name} out.onnx`"
            )
        exporter(pinned, path)
        if asked.file:
            repository.download(asked.file)  # the client has it by now, and only notes where the branch leads
    return path


def _choose(repository: "Repository", asked: HubId, exports: list[str]) -> str:
    if len(exports) == 1:
        return exports[0]
    if HUB_CONFIG in repository.files:
        folder = repository.download(HUB_CONFIG).parent
        if (named := find_graph(folder).relative_to(folder).as_posix()) in exports:
            return named
    raise InputError(f"{asked}: holds several exports; give {_spelt(asked, exports)}")


def _download(repository: "Repository", asked: HubId, graph: str) -> Path:
    """A copy that the client's cache holds may have been damaged since."""
    with suppress(InputError):
        if kept.is_whole(path := _download_both(repository, asked, graph, again=False)):
            return path
    return _download_both(repository, asked, graph, again=True)


def _download_both(repository: "Repository", asked: HubId, graph: str, again: bool) -> Path:
    path = repository.download(graph, again)
    if name := read_metadata(path).data_file:
        if (data := str(PurePosixPath(graph).parent / name)) not in repository.files:
            raise InputError(f"{asked}: has {graph} without {data}, which holds its weights")
        repository.download(data, again)
    return path


def _check_checkpoint(repository: "Repository", asked: HubId, has_graphs: bool) -> None:
    settings = [name for name in _SETTINGS if name in repository.files]
    if settings and any(fnmatch(file, pattern) for file in repository.files for pattern in _WEIGHTS):
        repository.download(settings[0])  # a gated one lists its files to anyone, and refuses here
        return
    if repository.is_offline:
        raise InputError(f"{asked}: the hub is out of reach, and this machine has only a part of it")
    if sources := _sources_in(repository):
        raise InputError(f"{asked}: holds GGUF files; give {_spelt(asked, sources)}")
    holds = "ONNX files from another tool, and no checkpoint" if has_graphs else "neither an export nor a checkpoint"
    raise InputError(f"{asked}: holds {holds}; give the id of the original model")


def _spelt(asked: HubId, files: list[str]) -> str:
    return " or ".join(str(asked._replace(file=file)) for file in files)
