"""Put a text, or a query and a document, through a model's own template, as sentence-transformers does."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from qwen_runtime.format.contract import Metadata
from qwen_runtime.text.sandbox import run_template


def render_input(metadata: Metadata, prompt: str, contents: Mapping[str, str]) -> str:
    """The contents are by role. A prompt is the system message."""
    by_role = {"system": prompt, **contents} if prompt else contents
    structured = metadata.input_format == "structured"
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if structured else text}
        for role, text in by_role.items()
    ]
    given: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
    given |= {"strftime_now": datetime.now().strftime, **metadata.special_tokens, **metadata.input_variables}
    return run_template(metadata.input_template, given | {"messages": messages})
