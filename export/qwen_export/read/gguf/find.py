"""Which file is the GGUF that was meant."""

from collections.abc import Callable
from glob import escape
from pathlib import Path

from qwen_export.read.gguf.file import shard_names
from qwen_export.read.jsonfile import refuse_lfs_pointer
from qwen_export.read.weightfiles import adapter_file, model_files
from qwen_runtime.errors import InputError

_MAGIC = b"GGUF"


def gguf_at(path: Path) -> Path | None:
    """The file, known by its content since ollama's have no extension; or a folder's one model, if it has no other."""
    if path.is_dir():
        return None if model_files(path) or adapter_file(path) else _only_model_in(path)
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return path
    if path.suffix == ".gguf":
        refuse_lfs_pointer(path)
        raise InputError(f"{path}: cut short, or not a GGUF file; download it again")
    return None


def download_gguf(file: str, fetch: Callable[[list[str]], Path], repository: str) -> Path:
    """With its other shards."""
    if not file.endswith(".gguf") or ".." in Path(file).parts or Path(file).anchor:
        raise InputError(f"{repository}:{file}: only a .gguf file can be named; give {repository} alone")
    if not (path := fetch(list(map(escape, shard_names(file)))) / file).is_file():
        raise InputError(f"{repository}: has no file {file}")
    return path


def _only_model_in(folder: Path) -> Path | None:
    files = (file.name for file in folder.glob("*.gguf") if "mmproj" not in file.name and file.name[0] != ".")
    names = sorted({shard_names(name)[0]: name for name in files}.values())  # one of each model's shards
    if len(names) > 1:
        raise InputError(f"{folder}: holds several GGUF models; name one, such as {folder / names[0]}")
    return gguf_at(folder / names[0]) if names else None
