"""Where a model or an adapter came from. It names no path, so that the same export gives the same bytes."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from qwen_export.read.located import Source

_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})(?:/(.*))?")


def provenance(source: Source, adapter: Path | None) -> dict[str, Any]:
    found = _of(source.path, source.folder) | {
        key: value for key, value in source.about.items() if isinstance(value, str)
    }
    if adapter:
        with adapter.open("rb") as file:
            own = _of(adapter.parent, adapter.parent) | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        found |= {"adapter": True} | {f"adapter_{key}": value for key, value in own.items()}
    return found


def _of(path: Path, folder: Path) -> dict[str, Any]:
    """The hub's client keeps the id and the commit in its folders' names."""
    facts = {}
    if cached := _IN_HUB_CACHE.fullmatch(path.absolute().as_posix()):
        facts = {"source": f"{cached[1]}/{cached[2]}", "commit": cached[3], "file": cached[4]}
    return facts | {"licence": _licence(folder / "README.md")}


def _licence(card: Path) -> str:
    from huggingface_hub import metadata_load

    with suppress(Exception):  # a card is free text, and one that cannot be read stops no export
        fields = metadata_load(card) or {}
        name = fields.get("license_name") or fields.get("license") or ""
        return ", ".join(name) if isinstance(name, list) else str(name)
    return ""
