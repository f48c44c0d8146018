"""One commit of a repository on the hub. Importing the client is slow, so import this late."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url, model_info, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from qwen_runtime.hub.failures import UnreachableError, explained
from qwen_runtime.hub.ids import HubId

_PRODUCER = b"\x12\x09qwen-onnx"  # field 2 of ModelProto, which follows the two bytes of its version
_START_BYTES = 2 + len(_PRODUCER)
_PATIENCE = 10  # seconds


class Repository:
    """`or_cached`: with no hub in reach, it is what the client's own cache holds, as after `hf download`."""

    def __init__(self, asked: HubId, or_cached: bool) -> None:
        self._asked = asked
        self._cached: Path | None = None
        try:
            with explained(self._asked.repository, self._asked.revision):
                info = model_info(asked.repository, revision=asked.revision or None, timeout=_PATIENCE)
            self.commit, self.files = str(info.sha), sorted(each.rfilename for each in info.siblings or ())
        except UnreachableError:
            if not or_cached or (folder := self._cached_snapshot()) is None:
                raise
            self.commit, self._cached = folder.name, folder
            self.files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    @property
    def is_offline(self) -> bool:
        return self._cached is not None

    def is_export(self, file: str) -> bool:
        """Reads its first bytes alone: other tools' files are often large, and lie beside a checkpoint."""
        return self._start_of(file)[2:_START_BYTES] == _PRODUCER

    def download(self, file: str, again: bool = False) -> Path:
        if self._cached is not None:
            return self._cached / file
        repository, asked, _ = self._asked
        with explained(repository, asked):
            # By the name that was asked for, so that the client records where that leads. Otherwise it would not find
            # the snapshot offline, and `hf cache prune` would delete it.
            path = Path(hf_hub_download(repository, file, revision=asked or None, force_download=again))
            if self.commit not in path.parts:  # the branch has just moved
                path = Path(hf_hub_download(repository, file, revision=self.commit, force_download=again))
        return path

    def _start_of(self, file: str) -> bytes:
        if self._cached is not None:
            with (self._cached / file).open("rb") as opened:
                return opened.read(_START_BYTES)
        url = hf_hub_url(self._asked.repository, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            explained(self._asked.repository, self._asked.revision),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response,
        ):
            if response.status_code == 416:  # an empty file
                return b""
            hf_raise_for_status(response)
            return next(response.iter_bytes(_START_BYTES), b"")

    def _cached_snapshot(self) -> Path | None:
        repository, revision, _ = self._asked
        with suppress(OSError):
            return Path(
                snapshot_download(repository, revision=revision or None, local_files_only=True, ignore_patterns="*")
            )
        return None
