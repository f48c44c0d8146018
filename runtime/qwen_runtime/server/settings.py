"""How a server is set up: ort-serve's flags, and the arguments of the Ray Serve application."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qwen_runtime.errors import InputError
from qwen_runtime.hub.find import find_model
from qwen_runtime.hub.ids import Given, hub_id
from qwen_runtime.runners.loading import Loading

API_KEY_VARIABLE = "QWEN_ONNX_API_KEY"
STOCK_CONTEXT = 4096
BODY_BYTES, BODY_BYTES_WITH_IMAGES = 2**22, 2**26


@dataclass(frozen=True)
class Settings(Loading):
    model: Path | str | Sequence[Path | str]
    model_name: str | Sequence[str] | None = None  # one for each
    max_queue: int = 64
    max_body_bytes: int | None = None
    api_key: str | None = None
    stall_seconds: int = 30
    cors_origin: str | Sequence[str] = ()
    allow_host: str | Sequence[str] = ()
    chat_template: Path | str | None = None
    alias: str | Sequence[str] = ()  # each is PATTERN=NAME

    def __post_init__(self) -> None:
        if (
            self.max_queue < 0
            or self.stall_seconds < 1
            or (self.max_body_bytes is not None and self.max_body_bytes < 1)
        ):
            raise InputError("max_queue must be 0 or more, and max_body_bytes and stall_seconds 1 or more")
        for origin in self.origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise InputError(f"{origin!r} is not an origin; give one like http://localhost:3000, or *")
        for name in self.hosts:
            if not re.fullmatch(r"[\w.*-]+", name):
                raise InputError(f"{name!r} is not a host's name; give one like llm.example.com, with no port, or *")
        if self.key == "":  # most likely an unset shell variable
            raise InputError("the API key is empty; give one, or leave it out to serve without")

    @property
    def origins(self) -> list[str]:
        """As a browser writes them."""
        given = [self.cors_origin] if isinstance(self.cors_origin, str) else self.cors_origin
        return [origin.rstrip("/").lower() for origin in given]

    @property
    def hosts(self) -> list[str]:
        given = [self.allow_host] if isinstance(self.allow_host, str) else self.allow_host
        return [name.removesuffix(".").lower() for name in given]

    @property
    def sources(self) -> dict[str, Given]:
        """The paths or hub ids of the models, by name."""
        given = [self.model] if isinstance(self.model, str | os.PathLike) else self.model
        names = self.model_name or [_default_name(each) for each in given]
        names = [names] if isinstance(names, str) else names
        if not given or len(set(names)) != len(given) or len(names) != len(given):
            raise InputError("each model needs a name of its own; give --model-name once for each, in their order")
        return dict(zip(names, given, strict=True))

    @cached_property
    def paths(self) -> dict[str, Path]:
        return {name: find_model(given).path for name, given in self.sources.items()}

    @property
    def names(self) -> list[str]:
        """That a request may give."""
        adapters = list(self.adapters or ())
        if taken := self.paths.keys() & adapters:
            raise InputError(f"the adapter {min(taken)!r} takes a name that a model has")
        return [*self.paths, *adapters]

    @property
    def aliases(self) -> dict[str, str]:
        """Our name for each pattern of clients' names."""
        aliases: dict[str, str] = {}
        for given in [self.alias] if isinstance(self.alias, str) else self.alias:
            pattern, _, name = given.partition("=")
            if not pattern or name not in self.names:
                raise InputError(f"the alias {given!r} must be THEIRS=OURS, and ours are: {', '.join(self.names)}")
            if pattern in self.names or aliases.setdefault(pattern, name) != name:
                raise InputError(f"the alias {given!r} takes a name that another model has")
        return aliases

    @property
    def key(self) -> str | None:
        return os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key


def _default_name(given: Given) -> str:
    """A hub id, a folder's whole name, or a file's without its extension. The ".6B" of Qwen3-0.6B is none."""
    if hub_id(given):
        return str(given)
    if (path := Path(given)).is_dir():
        return os.path.basename(os.path.abspath(path))
    return path.stem if path.suffix[1:].isalpha() else path.name
