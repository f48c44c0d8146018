"""Read a checkpoint's JSON files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qwen_runtime.errors import InputError

_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); correct it or download it again") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_present(path) else {}


def is_present(path: Path) -> bool:
    """True for a broken link too: that file is meant to be there, so reading it must fail, not be skipped."""
    return path.exists() or path.is_symlink()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        result[key] = value
    return result


def first_present(folders: Sequence[Path], name: str) -> Path:
    """The file in the first folder that has it, or else where the last would."""
    return next((folder / name for folder in folders if is_present(folder / name)), folders[-1] / name)
