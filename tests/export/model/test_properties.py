"""Seeded property tests of the model and the file."""

import numpy as np
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from checkpoints import (
    FAMILIES,
    assert_close,
    export,
    growing_cache_logits,
    make_checkpoint,
    shared_cache_logits,
    some_ids,
    transformers_logits,
)
from qwen_export.quantize.packing import pack
from qwen_export.quantize.rounding import round_to_nearest
from qwen_runtime import Model


@st.composite
def configs(draw):
    family, kv_heads, group = draw(st.sampled_from(FAMILIES)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    shape = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "hidden_size": kv_heads * group * draw(st.integers(4, 10)),
        "head_dim": draw(st.sampled_from([16, 32, 48])),
        "intermediate_size": draw(st.integers(5, 80)),
        "num_hidden_layers": draw(st.integers(1, 3)),
        "tie_word_embeddings": draw(st.booleans()),
        "rope_theta": draw(st.sampled_from([100.0, 1e4, 1e6])),
    }
    if family != "llama" and draw(st.booleans()):
        shape |= {"use_sliding_window": True, "sliding_window": draw(st.integers(2, 9)), "max_window_layers": 0}
    return family, shape


@settings(max_examples=8, phases=[Phase.generate])
@given(configs())
def test_any_small_config_reaches_parity(tmp_path_factory, config):
    family, shape = config
    folder, ids = make_checkpoint(tmp_path_factory.mktemp("config"), family, **shape), some_ids(20)
    assert_close(Model(export(folder, folder / "out.onnx")).logits(ids), transformers_logits(folder, ids))


@settings(max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_any_chunking_gives_the_same_logits(tiny, sizes):
    ids = some_ids(sum(sizes))
    chunks = [part.tolist() for part in np.split(ids, np.cumsum(sizes)[:-1])]
    whole = growing_cache_logits(tiny, [ids])
    assert_close(shared_cache_logits(tiny, chunks, capacity=len(ids)), whole)
    assert_close(growing_cache_logits(tiny, chunks), whole)


@given(st.lists(st.integers(0, 15), min_size=1, max_size=40))
def test_packing_round_trips(codes):
    packed = pack(torch.tensor(codes, dtype=torch.uint8), 4).tolist()
    assert [nibble for byte in packed for nibble in (byte % 16, byte // 16)] == codes + [0] * (len(codes) % 2)


@given(st.sampled_from([4, 8]), st.sampled_from([16, 48, 128, 384]), st.floats(-3, 3), st.sampled_from([0, 1e-3, 50]))
def test_rounding_is_within_half_a_step(bits, columns, offset, spread):
    matrix = torch.randn(5, columns, generator=torch.Generator().manual_seed(0)) * spread + offset
    quantized = round_to_nearest(matrix, bits)
    error = (quantized.float() - matrix).reshape(quantized.codes.shape).abs().amax(-1)
    assert (error <= 0.501 * quantized.scales).all()
