"""The one check that does not rest on our reading of the source: a trained model predicts plain text.

Every other check compares two passes over the same tensors, so weights that were misread agree with themselves.
"""

from tokenizers import Tokenizer
from torch import Tensor, tensor

from qwen_export.progress import say
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.verify import limits
from qwen_export.verify.errors import refuse
from qwen_export.verify.original import Original, run_original
from qwen_export.verify.trained import pairs_found
from qwen_runtime.format.contract import Metadata, Task

_GUESSES = 5
_FEWEST_TOKENS = 64


def check_prediction(checkpoint: Checkpoint, metadata: Metadata, original: Original) -> float | None:
    """The share of the passage's tokens that it predicts. None, with a notice, where that tells nothing."""
    if reason := _why_not(checkpoint, metadata, original):
        say(f"the prediction check does not apply, since {reason}; a misread source would pass the other checks")
        return None
    share = tokens_predicted(original.ids, original.logits)
    found = f"{share:.0%} of a plain English passage's tokens are among the model's first {_GUESSES} guesses"
    if share >= limits.USUAL_PREDICTED:
        say(f"the source reads as a trained model: {found}")
    elif share >= limits.LEAST_PREDICTED:
        say(f"WARNING: only {found}. The model is weak or unusual, or partly misread: try the export before you use it")
    elif checkpoint.adapter_folder and _base_predicts(checkpoint, original.ids):
        say(
            f"WARNING: with the adapter only {found}, though its base alone predicts well. "
            "The adapter is for a narrow task, or is untrained, or has another base: try the export before you use it"
        )
    else:
        refuse(
            f"the token tables are those of a trained model, but only {found} (the least is "
            f"{limits.LEAST_PREDICTED:.0%}), so its weights are damaged or in a layout that was misread; "
            "if it is not meant to predict English, pass --no-prediction-check"
        )
    return share


def tokens_predicted(ids: list[int], logits: Tensor) -> float:
    """By rank and not by likelihood, which a sound but overconfident fine-tune would fail. A tie is a miss."""
    guesses, following = logits[:-1], tensor(ids[1:])[:, None]
    ranks = (guesses >= guesses.gather(1, following)).sum(1)
    return float((ranks <= _GUESSES).float().mean())


def _why_not(checkpoint: Checkpoint, metadata: Metadata, original: Original) -> str | None:
    if checkpoint.config.task != Task.GENERATE:
        return f"a model that is made to {checkpoint.config.task} need not predict text"
    if not metadata.tokenizer:
        return "there is no tokenizer"
    if len(original.ids) < _FEWEST_TOKENS:
        return "the context is too short"
    if (found := pairs_found(checkpoint, Tokenizer.from_str(metadata.tokenizer))) is None:
        return "the vocabulary has too few English words"
    if found < limits.TRAINED_PAIRS:
        return "related words do not lie close in the token tables: the model is untrained, or has another's tokenizer"
    return None


def _base_predicts(adapted: Checkpoint, ids: list[int]) -> bool:
    base = Checkpoint(str(adapted.source.path), task=Task.GENERATE)
    ids = [token for token in ids if token < base.config.vocab_size]  # an adapter may add tokens
    return tokens_predicted(ids, run_original(base, ids).logits) >= limits.LEAST_PREDICTED
