"""Which of a folder's files hold the weights, and the headers in them."""

import re
from pathlib import Path, PureWindowsPath

from qwen_export.read import pickled
from qwen_export.read.jsonfile import is_present, read_json, refuse_lfs_pointer
from qwen_export.read.tensors import Header, safetensors_headers
from qwen_runtime.errors import InputError

# Each in the order in which transformers and peft look for them.
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = ".index.json"  # follows the name of the file that was split
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")


def read_headers(files: list[Path]) -> dict[str, Header]:
    entries: dict[str, Header] = {}
    for path in files:
        refuse_lfs_pointer(path)
        found = pickled.pickled_headers(path) if path.suffix in pickled.SUFFIXES else safetensors_headers(path)
        if repeated := found.keys() & entries.keys():
            key = min(repeated)
            raise InputError(f"{path}: {key} is also in {entries[key].file.name}; download the shards again")
        entries |= found
    return entries


def model_files(folder: Path) -> list[Path]:
    """A pickle counts only under transformers' name, since a trainer leaves others beside it."""
    found = [path for path in folder.glob("*.safetensors") if path.name[0] != "." and path.name not in ADAPTER_WEIGHTS]
    return sorted(found or folder.glob("pytorch_model*.bin"))


def adapter_file(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if is_present(folder / name)), None)


def files_in(folder: Path) -> list[Path]:
    found = model_files(folder)
    # An index is often left behind when weights are converted, so it counts only if the other kind is absent.
    is_pickled = found[0].suffix == ".bin" if found else not is_present(folder / (SAFETENSORS + INDEX))
    usual = PICKLE if is_pickled else SAFETENSORS
    for name in (usual, usual + INDEX):
        if is_present(folder / name):
            return files_named_by(folder / name)
    if len(found) > 1 and not _SHARD.fullmatch(found[0].name):
        raise InputError(f"{folder}: holds several files of weights and no {usual}{INDEX}; name the one to export")
    if not found:
        raise InputError(
            f"{folder}: no safetensors file or {PICKLE} here; download the model's weights into it, or name their file"
        )
    return files_named_by(found[0])


def files_named_by(path: Path) -> list[Path]:
    if path.suffix == ".onnx":
        raise InputError(f"{path}: an ONNX file; SOURCE is the checkpoint, and comes first")
    if path.name.endswith(INDEX):
        return _shards(path)
    index = path.parent / ((PICKLE if path.suffix == ".bin" else SAFETENSORS) + INDEX)
    if _SHARD.fullmatch(path.name) and not index.exists():
        raise InputError(f"{index}: missing, and {path.name} is only one shard; download the index")
    if index.exists() and path.name in shard_names(index):
        return _shards(index)
    return [path]


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(n, str) for n in weight_map.values()):
        raise InputError(f"{index}: has no weight_map of tensor names to files; download it again")
    return sorted(set(weight_map.values()))


def _shards(index: Path) -> list[Path]:
    names = shard_names(index)
    for name in names:
        parsed = PureWindowsPath(name)  # knows both kinds of slash, and drive letters
        if parsed.anchor or ".." in parsed.parts:
            raise InputError(f"{index}: names the shard {name!r}, which is outside its folder; refused")
        if not (index.parent / name).is_file():
            raise InputError(f"{index.parent / name}: this shard is missing; download it")
    return [index.parent / name for name in names]
