"""From what the user typed to a folder and its safetensors files."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from qwen_export.read.config import read_config
from qwen_export.read.jsonfile import is_present, read_json
from qwen_export.read.scheme import read_scheme
from qwen_runtime.errors import InputError

_log = logging.getLogger("qwen_export")

_INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# By name: offline, a pattern fails if it matches anything that was never fetched.
_SMALL_FILES = [_INDEX, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES += ["special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
_SMALL_FILES += [ADAPTER_CONFIG, "quantize_config.json", "quant_config.json", "modules.json", "1_Pooling/config.json"]
_SMALL_FILES += ["config_sentence_transformers.json", "sentence_bert_config.json", "1_LogitScore/config.json"]
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLE = "a pickle, which is never opened because it can run code; convert it to safetensors"
_OTHER_FORMATS = {
    ".bin": _PICKLE,
    ".pt": _PICKLE,
    ".pth": _PICKLE,
    ".ckpt": _PICKLE,
    ".gguf": "a GGUF file for llama.cpp; download the model's original safetensors",
    ".onnx": "an ONNX file; SOURCE is the safetensors checkpoint, and comes first",
}


@dataclass(frozen=True)
class Source:
    folder: Path
    files: list[Path]


def locate(source: str, revision: str | None = None, adapter: str | None = None) -> tuple[Source, Path | None]:
    """The weights, and the folder of any adapter. The source itself may be one."""
    path = _find(source, revision)
    if _is_adapter(path):
        if adapter is not None:
            raise InputError(f"{source}: is an adapter too; with --adapter, SOURCE is the base model")
        folder = _adapter_folder(path)
        return _weights_at(_base_of(folder)), folder
    if adapter is not None:
        return _weights_at(path), _adapter_folder(_find(adapter))
    if (beside := _folder_of(path) / ADAPTER_WEIGHTS).exists():
        _log.warning("%s: is not applied; pass --adapter if the full weights beside it are its base", beside)
    return _weights_at(path), None


def _find(source: str, revision: str | None = None) -> Path:
    # Paths stay as typed: in a hub cache, resolving a link leaves the folder that has config.json.
    path = Path(source).expanduser()
    if not path.exists():
        is_file_name = path.suffix in (".safetensors", ".json", *_OTHER_FORMATS)
        if is_file_name or is_present(path) or not _HUB_ID.fullmatch(source):
            raise InputError(f"{source}: no such file or folder, and not a hub id such as Qwen/Qwen3-0.6B")
        path = download(source, revision)
    elif revision is not None:
        raise InputError(f"{source}: is on this machine, and --revision applies to a hub id only")
    return path


def _weights_at(path: Path) -> Source:
    folder = _folder_of(path)
    files = _files_in(folder) if path.is_dir() or path.name == "config.json" else _files_named_by(path)
    if not is_present(folder / "config.json"):
        raise InputError(f"{folder / 'config.json'}: missing; download the model's config.json beside its weights")
    return Source(folder, files)


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _is_adapter(path: Path) -> bool:
    folder = _folder_of(path)
    has_one = any((folder / name).exists() for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG))
    return has_one and (path.name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG) or not _weight_files(folder))


def _adapter_folder(path: Path) -> Path:
    folder = _folder_of(path)
    if (folder / "adapter_model.bin").exists() and not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder / 'adapter_model.bin'}: {_PICKLE}")
    for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        if not is_present(folder / name):
            raise InputError(f"{folder / name}: missing; an adapter needs both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}")
    return folder


def _base_of(adapter: Path) -> Path:
    settings = read_json(adapter / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    try:
        if not name or not isinstance(name, str):
            raise InputError(f"{adapter / ADAPTER_CONFIG}: names none")
        is_local = Path(name).expanduser().exists()
        return _find(name, revision if isinstance(revision, str) and not is_local else None)
    except InputError as error:
        raise InputError(
            f"the adapter's base model was not found ({error}); give it as SOURCE, and pass --adapter {adapter}"
        ) from error


def _weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.safetensors") if path.name[0] != "." and path.name != ADAPTER_WEIGHTS)


def download(repository: str, revision: str | None = None) -> Path:
    """Fetch the small files first, so that a model which would be refused costs no long download."""
    folder = _snapshot(repository, revision, _SMALL_FILES)
    if (folder / "config.json").exists():
        read_config(folder / "config.json")
        read_scheme(folder)
    names = _shard_names(folder / _INDEX) if (folder / _INDEX).exists() else []
    folder = _snapshot(repository, revision, ["model.safetensors", *names])
    if not _weight_files(folder) and not names:
        folder = _snapshot(repository, revision, ["*.safetensors"], ignored=["*/*"])
    if not any(folder.glob("*.safetensors")) and not names:
        raise InputError(
            f"{repository}: has no safetensors weights; GGUF and .bin are not supported, so use the original"
        )
    return folder


def _snapshot(repository: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository}: has no revision {revision}; give a branch, a tag or a whole commit") from error
    except Exception as error:  # the hub client raises from several HTTP libraries
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, errors.RepositoryNotFoundError) or re.search(r"\b40[13]\b", reason):
            reason += " If it is gated or private, get access on its page, and set HF_TOKEN to your token."
        raise InputError(f"{repository}: no such folder, and the hub did not serve it: {reason}") from error


def _files_in(folder: Path) -> list[Path]:
    for name in ("model.safetensors", _INDEX):  # transformers' order
        if is_present(folder / name):
            return _files_named_by(folder / name)
    found = _weight_files(folder)
    if len(found) > 1 and not _SHARD.fullmatch(found[0].name):
        raise InputError(f"{folder}: holds several safetensors files and no {_INDEX}; name the one to export")
    found = found or sorted(
        path for path in folder.iterdir() if path.suffix in _OTHER_FORMATS and path.suffix != ".onnx"
    )
    if not found:
        raise InputError(f"{folder}: no safetensors file here; download the model's weights into it")
    return _files_named_by(found[0])


def _files_named_by(path: Path) -> list[Path]:
    if path.suffix in _OTHER_FORMATS:
        raise InputError(f"{path}: {_OTHER_FORMATS[path.suffix]}")
    if path.name.endswith(".safetensors.index.json"):
        return _shards(path)
    index = path.parent / _INDEX
    if _SHARD.fullmatch(path.name) and not index.exists():
        raise InputError(f"{index}: missing, and {path.name} is only one shard; download the index")
    if index.exists() and path.name in _shard_names(index):
        return _shards(index)
    return [path]


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(n, str) for n in weight_map.values()):
        raise InputError(f"{index}: has no weight_map of tensor names to files; download it again")
    return sorted(set(weight_map.values()))


def _shards(index: Path) -> list[Path]:
    names = _shard_names(index)
    for name in names:
        parsed = PureWindowsPath(name)  # knows both kinds of slash, and drive letters
        if parsed.anchor or ".." in parsed.parts:
            raise InputError(f"{index}: names the shard {name!r}, which is outside its folder; refused")
        if not (index.parent / name).is_file():
            raise InputError(f"{index.parent / name}: this shard is missing; download it")
    return [index.parent / name for name in names]
