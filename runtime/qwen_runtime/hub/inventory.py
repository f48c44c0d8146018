"""What hub ids have left on this machine, and removing it. Importing the hub's client is slow, so import this late."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from filelock import FileLock, Timeout
from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from qwen_runtime.errors import InputError
from qwen_runtime.format.modelfile import read_metadata, weights_path
from qwen_runtime.hub import kept
from qwen_runtime.hub.ids import HubId, parse

EXPORTED, DOWNLOADED, SOURCE = "exported here", "downloaded export", "other downloads"


class Item(NamedTuple):
    name: HubId
    kind: str
    bytes: int
    path: Path


def inventory() -> list[Item]:
    downloads, items = dict[str, CachedRepoInfo](), list[Item]()
    with suppress(CacheNotFound):
        downloads = _models_in(scan_cache_dir(constants.HF_HUB_CACHE))
    for folder in sorted(kept.home().glob("*--*")):
        repository = folder.name.replace("--", "/", 1)
        items += _exported(repository, folder)
        if repository in downloads:
            items += _downloaded(downloads[repository], folder)
    return items


def remove(given: str) -> tuple[list[Item], list[Item]]:
    """What it has removed, and the downloads that it leaves because other programs may use them."""
    if (asked := parse(given)) is None:
        raise InputError(f"{given}: not a hub id; give one that ort-info --kept lists")
    own = [item for item in inventory() if item.name.repository == asked.repository]
    removed = [item for item in own if item.kind != SOURCE and _is_meant(item.name, asked)]
    if not removed:
        rest = f"; `hf cache rm model/{asked.repository}` deletes its downloads" if own else ""
        raise InputError(f"{given}: no export is kept for it, as ort-info --kept shows{rest}")
    for item in removed:
        if item.kind == EXPORTED:
            _remove_folder(item)
        else:
            _remove_download(item)
    return removed, [item for item in own if item.kind == SOURCE]


def _is_meant(name: HubId, asked: HubId) -> bool:
    return name.revision.startswith(asked.revision) and asked.file in ("", name.file)


def _models_in(cache: HFCacheInfo) -> dict[str, CachedRepoInfo]:
    return {each.repo_id: each for each in cache.repos if each.repo_type == "model"}


def _all_files(model: CachedRepoInfo) -> list[CachedFileInfo]:
    return [file for commit in model.revisions for file in commit.files]


def _exported(repository: str, folder: Path) -> Iterator[Item]:
    for own in sorted(each for each in folder.iterdir() if each.is_dir() and each.name != "notes"):
        commit, _, file = own.name.partition("-")
        if size := sum(each.stat().st_size for each in own.rglob("*") if each.is_file()):
            yield Item(HubId(repository, commit, unquote(file)), EXPORTED, size, own)


def _downloaded(model: CachedRepoInfo, folder: Path) -> Iterator[Item]:
    files = _all_files(model)
    rest = {file.blob_path: file.size_on_disk for file in files}
    for name, graph in _noted_downloads(folder).items():
        if own := {file.blob_path: file.size_on_disk for file in _files_of(graph, files)}:
            yield Item(name, DOWNLOADED, sum(own.values()), graph)
            rest = {blob: size for blob, size in rest.items() if blob not in own}
    if rest:
        yield Item(HubId(model.repo_id), SOURCE, sum(rest.values()), model.repo_path)


def _noted_downloads(folder: Path) -> dict[HubId, Path]:
    found = {}
    for note in sorted(folder.glob("notes/*.json")):
        with suppress(OSError, TypeError, ValueError):
            path, name = json.loads(note.read_bytes())
            if (pinned := parse(name)) and not Path(path).is_relative_to(folder):
                file = Path(path).as_posix().partition(f"/{pinned.revision}/")[2]
                found[pinned._replace(file=file)] = Path(path)
    return found


def _files_of(graph: Path, files: list[CachedFileInfo]) -> list[CachedFileInfo]:
    """The graph and its weights, whose name is in the graph unless that is damaged."""
    paths = {graph}
    with suppress(InputError, OSError):
        paths.add(weights_path(graph, read_metadata(graph)))
    places = {path.parent.resolve() / path.name for path in paths}
    return [file for file in files if file.file_path in places]


def _remove_folder(item: Item) -> None:
    try:
        with FileLock(item.path / "lock", blocking=False), FileLock(item.path / "writing", blocking=False):
            for graph in item.path.glob("*.onnx"):  # first, so that nothing finds half of an export
                graph.unlink()
    except Timeout as error:
        raise InputError(f"{item.name}: is being exported; wait for that, or stop it") from error
    shutil.rmtree(item.path)


def _remove_download(item: Item) -> None:
    """Another commit may hold the same bytes. Newer clients share them between repositories too, and see to that."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    files = _all_files(_models_in(cache)[item.name.repository])
    own = _files_of(item.path, files)
    if hasattr(cache, "delete_files"):
        cache.delete_files(*own).execute()
        return
    for file in own:
        file.file_path.unlink()
        if all(other in own for other in files if other.blob_path == file.blob_path):
            file.blob_path.unlink(missing_ok=True)
