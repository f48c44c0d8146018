"""A text file as token ids, for calibration and evaluation."""

from pathlib import Path

from qwen_runtime.cli.common import read_text
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import MAX_PROMPT_CHARACTERS, PromptEncoder


def tokenize_file(path: Path, metadata: Metadata) -> list[int]:
    """The ids of the file's first MAX_PROMPT_CHARACTERS characters."""
    text = read_text(path, MAX_PROMPT_CHARACTERS)
    try:
        return PromptEncoder(metadata).encode(text, Options(raw=True)) if text else []
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
