"""Who may share what in the cache. Whoever can see what was reused can spell out another's prompt, token by token."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

from qwen_runtime.cache.base import common_prefix
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import Prompt


def keep_apart(works: Sequence[Work], salt: str | None, user: str | None, shared: int = 0) -> None:
    """Works of different salts share nothing. Those of different users share only their first `shared` tokens."""
    for work in works:
        work.cache_salt = ascii(salt).encode() if salt else b""
        if user and shared < len(work.tokens):
            # The cache names each token by all that come before it, so one stand-in sets apart all that follow.
            [key] = work.keys(work.tokens[shared : shared + 1], shared)
            work.stand_in(shared, 1, hashlib.sha256(ascii((user, key)).encode()).digest())


def shared_start(model: LoadedModel, prompt: Prompt, options: Options, ids: list[int]) -> int:
    """How many of a user's tokens follow from the system prompt and the tools alone."""
    if not options.user:
        return 0
    first = prompt[0] if len(prompt) else None
    system = [first] if isinstance(first, Mapping) and first.get("role") in ("system", "developer") else []
    with suppress(InputError):  # there is no template
        encoder = model.encoder.with_context(None)
        one, other = (encoder.encode([*system, {"role": "user", "content": text}], options) for text in "?a")
        return min(common_prefix(one, other), common_prefix(one, ids))
    return 0
