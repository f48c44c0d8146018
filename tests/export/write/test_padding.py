"""A graph gives the right logits for a padded batch, or fails."""

import numpy as np
import onnxruntime
import pytest

from checkpoints import assert_close, some_ids, transformers_logits
from qwen_runtime.format import contract
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(6)


def logits_of(path, mask, keep):
    metadata = read_metadata(path)
    past = [np.zeros((2, *shape), np.float32) for shape in metadata.past_shapes(0)]
    feeds = dict(zip(contract.past_names(metadata.layers, metadata.recurrent_layers), past, strict=True))
    feeds |= {"input_ids": np.array([IDS] * 2), "attention_mask": np.array([[1] * 6, mask])}
    return onnxruntime.InferenceSession(path).run(["logits"], feeds | {"num_logits_to_keep": np.array(keep)})[0]


@pytest.mark.parametrize("flags", [(), ("--graph", "portable")], ids=" ".join)
def test_only_padding_on_the_right_within_the_kept_positions_is_taken(export_of, checkpoint_of, flags):
    path, expected = export_of("qwen3", *flags), transformers_logits(checkpoint_of("qwen3"), IDS)
    assert_close(logits_of(path, [1, 1, 1, 1, 0, 0], 3)[1, 0], expected[3])
    for mask, keep in [
        ([0, 0, 1, 1, 1, 1], 1),
        ([0, 1, 1, 1, 1, 1], 6),
        ([1, 0, 1, 1, 1, 1], 6),
        ([1, 1, 1, 1, 1, 0], 1),
    ]:
        with pytest.raises(Exception, match="send one prompt at a time"):
            logits_of(path, mask, keep)


def test_a_recurrent_state_takes_no_padding(export_of):
    assert np.isfinite(logits_of(export_of("qwen3_5"), [1] * 6, 1)).all()
    with pytest.raises(Exception, match="send one prompt at a time"):
        logits_of(export_of("qwen3_5"), [1, 1, 1, 1, 1, 0], 6)
