"""Whether a model was trained, told from its tables of tokens alone, which no misreading of the layers can touch."""

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import EMBEDDING, HEAD

_FEWEST_PAIRS = 16
_RELATED = (
    "he/she north/south two/three red/blue big/large king/queen mother/father water/Water is/was good/better "
    "day/days up/down city/town begin/start said/says small/tiny buy/sell often/usually child/children "
    "summer/winter this/that can/could book/books left/right black/white make/made year/month open/close "
    "June/July walk/walking dog/cat question/answer"
)


def pairs_found(checkpoint: Checkpoint, tokenizer: Tokenizer) -> float | None:
    """The share of words whose row is nearer to their partner's than to any other word's partner.

    Random rows give one pair in all. None if the tokenizer has too few of the words as single tokens.
    """
    pairs = [[_token(tokenizer, word) for word in pair.split("/")] for pair in _RELATED.split()]
    known = [pair for pair in pairs if all(token in range(checkpoint.config.vocab_size) for token in pair)]
    if len(known) < _FEWEST_PAIRS:
        return None
    ids, shares = torch.tensor(known), []
    for table in [EMBEDDING] if checkpoint.tied else [EMBEDDING, HEAD]:
        rows = checkpoint.read(table)[ids].float()
        words, partners = F.normalize(rows - rows.mean((0, 1)), dim=-1).unbind(1)
        shares.append(float(((words @ partners.T).argmax(1) == torch.arange(len(ids))).float().mean()))
    return max(shares)


def _token(tokenizer: Tokenizer, word: str) -> int:
    """Its id inside a sentence, or -1 if it takes several."""
    before, both = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("the", f"the {word}"))
    return int(both[-1]) if len(both) == len(before) + 1 else -1
