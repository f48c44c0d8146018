"""From what the user typed to a folder and its files of weights."""

import logging
import re
import shlex
from functools import partial
from pathlib import Path

from qwen_export.read import pickled
from qwen_export.read.config import read_config
from qwen_export.read.gguf.find import download_gguf, gguf_at
from qwen_export.read.gguf.source import open_gguf
from qwen_export.read.jsonfile import is_present, read_json
from qwen_export.read.located import Source
from qwen_export.read.lora_settings import ADAPTER_CONFIG
from qwen_export.read.other_tools import refuse_mlx, refuse_other_tools
from qwen_export.read.saved_modules import saved_task
from qwen_export.read.scheme import read_scheme
from qwen_export.read.weightfiles import (
    ADAPTER_WEIGHTS,
    INDEX,
    PICKLE,
    SAFETENSORS,
    adapter_file,
    files_in,
    files_named_by,
    model_files,
    read_headers,
    shard_names,
)
from qwen_runtime.errors import InputError
from qwen_runtime.hub.ids import parse
from qwen_runtime.hub.kept import note_download

_log = logging.getLogger("qwen_export")

# No wider than need be: offline, a pattern fails if it matches anything that was never fetched.
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES += ["chat_template.jinja", "additional_chat_templates/*.jinja"]
_SMALL_FILES += [ADAPTER_CONFIG, "quantize_config.json", "quant_config.json"]
# Those of sentence-transformers, which numbers the folders of its modules.
_SMALL_FILES += ["modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]_*/*config.json"]
# transformers loads a model and its tokenizer without these, so offline a snapshot may lack them.
_OTHER_FILES = [SAFETENSORS + INDEX, "special_tokens_map.json"]
_OTHER_FILES += ["preprocessor_config.json", "processor_config.json", "chat_template.json", "README.md"]
_BITSANDBYTES_NAME = re.compile(r"(.+?)(-unsloth)?-bnb-[48]bit", re.IGNORECASE)


def locate(source: str, revision: str | None = None, adapter: str | None = None) -> tuple[Source, Path | None]:
    """The weights, and the file of any adapter. The source itself may be one."""
    path = _find(source, revision)
    if _is_adapter(path) and not gguf_at(path):
        if adapter is not None:
            raise InputError(f"{source}: is an adapter too; with --adapter, SOURCE is the base model")
        file = _adapter_at(path)
        return _base_of(file.parent, source), file
    if adapter is not None:
        return _weights_at(path), _adapter_at(_find(adapter))
    if beside := adapter_file(_folder_of(path)):
        _log.warning("%s: is not applied; pass --adapter if the full weights beside it are its base", beside)
    return _weights_at(path), None


def _find(source: str, revision: str | None = None) -> Path:
    # Paths stay as typed: in a hub cache, resolving a link leaves the folder that has config.json.
    path = Path(source).expanduser()
    if not path.exists():
        asked = parse(source)
        is_file_name = path.suffix in (".safetensors", ".json", ".gguf", ".onnx", *pickled.SUFFIXES)
        if asked is None or is_present(path) or (is_file_name and not asked.file):
            raise InputError(f"{source}: no such file or folder, and not a hub id such as Qwen/Qwen3-0.6B")
        if asked.revision and revision:
            raise InputError(f"{source}: names its revision already; leave out --revision")
        name, revision = asked.repository, asked.revision or revision
        if asked.file:
            path = download_gguf(asked.file, partial(_snapshot, name, revision), name)
        else:
            path = download(name, revision)
    elif revision is not None:
        raise InputError(f"{source}: is on this machine, and --revision applies to a hub id only")
    if file := gguf_at(path):
        return file
    refuse_other_tools(path)
    return path


def _weights_at(path: Path) -> Source:
    if gguf_at(path):
        return open_gguf(path)
    folder = _folder_of(path)
    if not is_present(folder / "config.json"):
        saved_task([folder])  # refuses by name the modules that keep their models in folders of their own
    files = files_in(folder) if path.is_dir() or path.name == "config.json" else files_named_by(path)
    if not is_present(folder / "config.json"):
        raise InputError(f"{folder / 'config.json'}: missing; download the model's config.json beside its weights")
    return Source(path, folder, partial(read_headers, files))


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _is_adapter(path: Path) -> bool:
    folder, names = _folder_of(path), (*ADAPTER_WEIGHTS, ADAPTER_CONFIG)
    if not any((folder / name).exists() for name in names):
        return False
    # A trainer leaves pickles of its own state beside an adapter, so one counts as the model only if it is named.
    has_model = path.suffix in pickled.SUFFIXES or any(file.suffix != ".bin" for file in model_files(folder))
    return path.name in names or not has_model


def _adapter_at(path: Path) -> Path:
    if gguf_at(path):
        raise InputError(f"{path}: a GGUF adapter is not read; give the PEFT adapter that it came from")
    folder = _folder_of(path)
    file = path if path.name in ADAPTER_WEIGHTS else adapter_file(folder) or folder / ADAPTER_WEIGHTS[0]
    for needed in (file, folder / ADAPTER_CONFIG):
        if not is_present(needed):
            raise InputError(f"{needed}: missing; an adapter needs both {ADAPTER_CONFIG} and {file.name}")
    return file


def _base_of(adapter: Path, as_typed: str) -> Source:
    settings = read_json(adapter / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    try:
        if not name or not isinstance(name, str):
            raise InputError(f"{adapter / ADAPTER_CONFIG}: names none")
        is_local = Path(name).expanduser().exists()
        base = _weights_at(_find(name, revision if isinstance(revision, str) and not is_local else None))
        read_scheme(base.folder)
    except InputError as error:
        # unsloth saves the name of the 4-bit copy that it trained on, which is the original's with a suffix.
        copy = _BITSANDBYTES_NAME.fullmatch(str(name))
        raise InputError(
            f"the adapter's base model cannot be used ({error}); give the full-precision base as SOURCE: "
            f"export-onnx {shlex.quote(copy[1]) if copy else 'BASE'} OUT.onnx --adapter {shlex.quote(as_typed)}"
        ) from error
    return base


def download(repository: str, revision: str | None = None) -> Path:
    """Fetch the small files first, so that a model which would be refused costs no long download."""
    try:
        folder = _snapshot(repository, revision, _SMALL_FILES + _OTHER_FILES)
    except InputError as error:
        if not hasattr(error.__cause__, "snapshot_path"):  # which the client gives for a part of a snapshot
            raise
        folder = _snapshot(repository, revision, _SMALL_FILES)
    refuse_mlx(folder)
    if (folder / "config.json").exists():
        read_config(folder / "config.json")
        read_scheme(folder)

    def fetch(name: str) -> bool:
        if (folder / name).exists():
            return True
        index = folder / (name + INDEX)
        shards = shard_names(index) if index.exists() else []
        _snapshot(repository, revision, [name, *shards])
        return bool(shards or model_files(folder))

    # Many repositories hold their weights in both formats, so a pickle is asked for only when nothing else came.
    has_model = fetch(SAFETENSORS)
    if not has_model:
        _snapshot(repository, revision, ["*.safetensors"], ignored=["*/*"])
    if not has_model and not model_files(folder):
        _snapshot(repository, revision, [PICKLE + INDEX])
        has_model = fetch(PICKLE)
    for name in ADAPTER_WEIGHTS:
        if (folder / ADAPTER_CONFIG).exists() and not adapter_file(folder):
            _snapshot(repository, revision, [name])
    if not (has_model or model_files(folder) or adapter_file(folder)):
        raise InputError(
            f"{repository}: has no safetensors or {PICKLE}; if it has GGUF files, give {repository}:FILE.gguf"
        )
    return folder


def _snapshot(repository: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    from qwen_runtime.hub.failures import explained

    with explained(repository, revision):
        folder = snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored)
    note_download(repository)
    return Path(folder)
