"""Fill in the middle, as editors ask with `suffix`, in the form that Qwen's coders were trained on."""

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.problems import refusal
from qwen_runtime.text.prompts import Prompt

_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_ENDINGS = (*_MARKERS, "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>")


def middle_prompt(model: LoadedModel, prefix: Prompt, suffix: str) -> list[int]:
    """Both are a user's file, so a control token in them stays text."""
    encoder, control = model.encoder, model.encoder.style.control
    if missing := [name for name in _MARKERS if name not in control]:
        raise refusal("suffix", f"this model cannot fill in the middle: its tokenizer lacks {missing[0]}")
    first, second, last = (control[name] for name in _MARKERS)
    before = encoder.tokenize_as_text(prefix) if isinstance(prefix, str) else encoder.check_ids(prefix)
    return [*model.metadata.bos_ids, first, *before, second, *encoder.tokenize_as_text(suffix), last]


def middle_endings(model: LoadedModel) -> list[int]:
    control = model.encoder.style.control
    return [control[name] for name in _ENDINGS if name in control]
