"""One commit of a repository on the hub. Importing the client is slow, so import this late."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url, model_info, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from qwen_runtime.errors import InputError
from qwen_runtime.hub.ids import HubId

_PRODUCER = b"\x12\x09qwen-onnx"  # field 2 of ModelProto, which follows the two bytes of its version
_START_BYTES = 2 + len(_PRODUCER)
_PATIENCE = 10  # seconds
_GET_ACCESS = "get access on its page, and set HF_TOKEN to your token"


class UnreachableError(InputError):
    """The hub gave no verdict on the repository."""


class Repository:
    """`or_cached`: with no hub in reach, it is what the client's own cache holds, as after `hf download`."""

    def __init__(self, asked: HubId, or_cached: bool) -> None:
        self._asked = asked
        self._cached: Path | None = None
        try:
            with self._explained():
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

    def download(self, file: str) -> Path:
        if self._cached is not None:
            return self._cached / file
        with self._explained():
            return Path(hf_hub_download(self._asked.repository, file, revision=self.commit))

    def _start_of(self, file: str) -> bytes:
        if self._cached is not None:
            with (self._cached / file).open("rb") as opened:
                return opened.read(_START_BYTES)
        url = hf_hub_url(self._asked.repository, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._explained(),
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

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name, revision, _ = self._asked
        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(f"{name}: is gated on the hub; {_GET_ACCESS}") from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{name}: has no revision {revision}; give a branch, a tag or a whole commit") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            words = f"no such file or folder, and no such model on the hub; if it is private, {_GET_ACCESS}"
            raise InputError(f"{name}: {words}") from error
        except Exception as error:  # the client raises from several HTTP libraries
            if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                raise  # such as a full disk
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
                reason += f" If it is gated or private, {_GET_ACCESS}."
            raise UnreachableError(f"{name}: no such file or folder, and the hub did not serve it: {reason}") from error
