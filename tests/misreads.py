"""Plant misreadings in a trained checkpoint. As a script, it prints what the prediction check measures of each.

python tests/misreads.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from tokenizers import Tokenizer

from quantizers import GROUP, rounded
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.verify.original import run_original
from qwen_export.verify.prediction import tokens_predicted
from qwen_export.verify.probe import probe_ids
from qwen_export.verify.trained import pairs_found


def shifted(steps, bits=4):
    def change(weight, _):
        _, _, scales, floats = rounded(weight, bits)
        return floats + steps * scales.repeat_interleave(GROUP, 1)

    return change


def nibbles(weight, _):
    return weight.unflatten(0, (-1, 8))[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(0, 1)


def heads(weight, config):
    return weight.roll(config.head_dim, 0)


def interleaved(weight, config):
    return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def transposed(weight, _):
    return weight.T if len(weight) == weight.shape[1] else weight


# A change, and the parts of the names that it applies to.
SOUND = {"as it is": (None, []), "rounded to nearest in 4 bits": (shifted(0), ["_proj"])}
WRECKED = {
    "zero points 1 too high": (shifted(-1), ["_proj"]),
    "zero points 1 too high, feed-forward only": (shifted(-1), ["mlp."]),
    "zero points 1 too low": (shifted(1), ["_proj"]),
    "nibbles in the wrong order": (nibbles, ["_proj"]),
    "query heads moved by one": (heads, ["q_proj"]),
    "square matrices transposed": (transposed, ["_proj"]),
    "scales doubled": (lambda weight, _: 2 * weight, ["_proj"]),
    "gains 1 too high": (lambda weight, _: weight + 1, ["layernorm"]),
}
DOUBTFUL = {"RoPE's pairs interleaved": (interleaved, ["q_proj", "k_proj"])}
SLIGHT = {
    "zero points 1 too high, in 8 bits": (shifted(-1, bits=8), ["_proj"]),
    "nibbles in the wrong order, one middle layer": (nibbles, ["layers.15.mlp."]),
}


def misreading(change, parts):
    """A stand-in for Checkpoint.read."""
    right = Checkpoint.read

    def read(self, name):
        tensor = right(self, name)
        return change(tensor, self.config) if any(part in name for part in parts) else tensor

    return read


if __name__ == "__main__":
    checkpoint = Checkpoint(sys.argv[1])
    ids = probe_ids(assets := read_assets(checkpoint.folder, checkpoint.config))
    print(f"{pairs_found(checkpoint, Tokenizer.from_str(assets.tokenizer)):4.0%}  of related words pair up")
    for label, planted in (SOUND | WRECKED | DOUBTFUL | SLIGHT).items():
        checkpoint.read = misreading(*planted).__get__(checkpoint)
        print(f"{tokens_predicted(ids, run_original(checkpoint, ids).logits):4.0%}  {label}", flush=True)
