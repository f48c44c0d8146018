"""Render chat templates as transformers does, and input templates as sentence-transformers does."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.textfile import read_text
from qwen_runtime.text.sandbox import MAX_CHARACTERS, compile_template, run_template

Messages = Sequence[Mapping[str, Any]]


def template_for(metadata: Metadata, tools: bool) -> str:
    return (metadata.tool_chat_template if tools else "") or metadata.chat_template


def render(
    metadata: Metadata,
    messages: Messages,
    tools: Sequence[Mapping[str, Any]] | None = None,
    think: bool | None = None,
    *,
    variables: Mapping[str, Any] | None = None,
    continued: bool = False,
    now: datetime | None = None,
) -> str:
    """The prompt for a new assistant turn or, if `continued`, up to the end of the last message's content."""
    source = template_for(metadata, bool(tools))
    given: dict[str, Any] = {**metadata.special_tokens, "documents": None, **(variables or {})}
    given |= {"strftime_now": (now or datetime.now()).strftime, "tools": tools, "add_generation_prompt": not continued}
    if think is not None:  # templates tell unset from false
        given["enable_thinking"] = think
    if not continued:
        return run_template(source, given | {"messages": messages})
    tag = str(secrets.randbits(128))
    last = {**messages[-1], "content": f"{messages[-1]['content']}{tag} "}
    text, found, rest = run_template(source, given | {"messages": [*messages[:-1], last]}).partition(tag)
    if not found:
        raise InputError("this model's chat template leaves out the last message, so it cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()  # a template that trims would have trimmed this


def render_input(metadata: Metadata, prompt: str, contents: Mapping[str, str]) -> str:
    """For an embedder or a reranker. The contents are by role, and a prompt is the system message."""
    by_role = {"system": prompt, **contents} if prompt else contents
    structured = metadata.input_format == "structured"
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if structured else text}
        for role, text in by_role.items()
    ]
    given: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
    given |= {"strftime_now": datetime.now().strftime, **metadata.special_tokens, **metadata.input_variables}
    return run_template(metadata.input_template, given | {"messages": messages})


def read_template(path: Path) -> str:
    if not (source := read_text(path, MAX_CHARACTERS)).strip():
        raise InputError(f"{path}: is empty; a chat template is a Jinja program")
    compile_template(source)
    return source
