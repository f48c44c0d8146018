"""Tell a hub id from a path."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from qwen_runtime.errors import InputError

Given = str | os.PathLike[str]

_FORM = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./+-]+))?(?::(.+))?", re.ASCII)


class HubId(NamedTuple):
    """OWNER/NAME[@REVISION][:FILE]"""

    repository: str
    revision: str = ""
    file: str = ""

    def __str__(self) -> str:
        return self.repository + (f"@{self.revision}" if self.revision else "") + (f":{self.file}" if self.file else "")

    @property
    def can_move(self) -> bool:
        """Whether it names a branch or a tag."""
        return bool(self.revision) and not re.fullmatch(r"[0-9a-f]{40}", self.revision)


def parse(text: str) -> HubId | None:
    """By its form alone."""
    return HubId(*parts.groups("")) if (parts := _FORM.fullmatch(text)) else None


def hub_id(given: Given) -> HubId | None:
    """None for a path, even a mistyped one. A Path is always that, since it forgets a leading "./"."""
    if not isinstance(given, str) or not (asked := parse(given)) or os.path.lexists(given):
        return None
    path, has_extension = Path(given), Path(given).suffix[1:].isalpha()  # the ".6B" of Qwen3-0.6B is none
    if asked.repository == given and (has_extension or path.parent.is_dir()):
        return None
    return asked


def local_path(given: Given) -> Path:
    """Refuses a missing one that might be taken for a hub id. Whoever opens any other reports on it."""
    path = Path(given)
    if isinstance(given, str) and _FORM.fullmatch(path.as_posix()) and not os.path.lexists(path):
        may_be_id = _FORM.fullmatch(given) and not path.suffix[1:].isalpha()
        remedy = f"if you mean the model on the hub, give {given}@main" if may_be_id else "check the path"
        raise InputError(f"{given}: no such file or folder; {remedy}")
    return path
