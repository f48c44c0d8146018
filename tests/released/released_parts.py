"""What an adapter, a tower and an MTP head give. write_fixtures.py stores this for a release."""

from unittest.mock import patch

import numpy as np

from checkpoints import some_ids
from qwen_runtime import Model
from qwen_runtime.engine.draft_plan import Planner
from scripted import engine_of
from seeing import picture, user

IDS = some_ids(20)


def adapted_score(path, adapter):
    """Of the same tokens, with the adapter and without."""
    model = Model(path, adapters={"it": adapter})
    return [model.score(IDS[:4], [IDS[4:]], adapter=name)[0] for name in ("it", None)]


def image_logprobs(path, kernels):
    """Of each letter, as the answer about each of two pictures."""
    model, letters = Model(path, kernels=kernels), list("abcdefgh")
    return [model.score([user(picture(64, 96, seed), "What?")], letters) for seed in (0, 1)]


def mtp_logits(path):
    """Those of the head's first guess."""
    model, rows = Model(path), []
    head = engine_of(model)._loop._proposer.runner
    forward = head.forward

    def spy(spans):
        outputs = forward(spans)
        rows.extend(row.logits().copy() for row in outputs[0].rows)
        return outputs

    with patch.object(head, "forward", spy), patch.object(Planner, "length", lambda *_: 1):
        model.generate(IDS, max_new_tokens=3, temperature=0, ignore_eos=True)
    return np.array(rows[0])
