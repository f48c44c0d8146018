"""Keep web pages from using a server that was not opened to them.

A page can post to any address without asking, so its Origin is checked. It can also point its own name at this machine,
and is then of the same origin, so the Host is checked too.
"""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qwen_runtime.server.problems import Problem

_LOCAL_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")  # nobody can register one of these
_APPLICATIONS = ("app", "file", "tauri", "vscode-webview", "vscode-file")  # schemes that no web page can have


class RefuseStrangers:
    """With no `hosts`, names are checked on loopback alone, since only there are they all known."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], hosts: Sequence[str]) -> None:
        self._app, self._origins, self._has_hosts = app, origins, bool(hosts)
        self._names = [*_LOCAL_NAMES, socket.gethostname().lower(), *hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._refusal(scope)):
            return await problem.response(scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> Problem | None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is not None and not self._is_welcome(origin.lower()):
            return Problem(403, f"pages from {origin!r:.200} may not call this server; --cors-origin lets them")
        checks_names = self._has_hosts or is_loopback((scope.get("server") or [""])[0])
        if checks_names and (host := headers.get("host")) and not self._is_own(_name_in(f"//{host}")):
            return Problem(403, f"this server does not answer to the name {host!r:.200}; --allow-host adds one")
        return None

    def _is_welcome(self, origin: str) -> bool:
        is_local = origin.partition(":")[0] in _APPLICATIONS or is_loopback(_name_in(origin))
        return is_local or origin in self._origins or "*" in self._origins

    def _is_own(self, name: str) -> bool:
        """An address is always that, since no page can point one elsewhere."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return any(fnmatchcase(name, pattern) for pattern in self._names)


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""
