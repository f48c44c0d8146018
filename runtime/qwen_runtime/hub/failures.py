"""The hub client's failures, in one plain line each. Importing the client is slow, so import this late."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from qwen_runtime.errors import InputError

_GET_ACCESS = "get access on its page, and set HF_TOKEN to your token"


class UnreachableError(InputError):
    """The hub gave no verdict on the repository."""


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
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
        status = _http_status(error)
        if status in (401, 403):
            raise UnreachableError(f"{name}: the hub refused it; if it is gated or private, {_GET_ACCESS}") from error
        reason = f"it answered with status {status}" if status else _first_line(error)
        raise UnreachableError(f"{name}: no such file or folder, and the hub did not serve it: {reason}") from error


def _http_status(error: BaseException | None) -> int | None:
    """When the client finds nothing in its cache either, it wraps the hub's answer in another error."""
    while error is not None and not (isinstance(error, errors.HfHubHTTPError) and error.response is not None):
        error = error.__cause__
    return None if error is None else int(error.response.status_code)


def _first_line(error: BaseException) -> str:
    if hasattr(error, "snapshot_path"):  # it names the files that the cache lacks
        return str(error)
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
