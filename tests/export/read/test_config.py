"""config.json as people have it: right against transformers, or refused by name."""

import json

import pytest

from checkpoints import (
    assert_close,
    chunked_logits,
    cut,
    edit_json,
    export,
    make_checkpoint,
    some_ids,
    transformers_logits,
)
from eager import eager_logits
from qwen_export.read.config import read_config
from qwen_runtime import InputError

IDS = some_ids(70)
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"sliding_window": 4, "use_sliding_window": True}
DERIVED = ["rope_parameters", "layer_types"]


def changed(folder, family="qwen3", drop=DERIVED, **changes):
    edit_json(make_checkpoint(folder, family) / "config.json", drop, **changes)
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 5e5},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_theta": 500000, "rope_parameters": {"rope_theta": 5e5}, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 3}},
        {"rope_scaling": {"type": "yarn", **YARN}},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn", **YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}},
        {"rope_scaling": {"rope_type": "yarn", **YARN, "attention_factor": 1.5}},
        {"rope_scaling": {"rope_type": "yarn", **YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": {"rope_type": "yarn", **YARN, "attn_factor": 0.88}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0},
        {**SLIDING, "max_window_layers": 0},
        {**SLIDING, "max_window_layers": 1},
        {**SLIDING, "max_window_layers": 2},
        {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
        {"rms_norm_eps": 0.01},
        {"dtype": "bfloat16"},
        {"torch_dtype": "float16", "dtype": None},
    ],
    ids=json.dumps,
)
def test_settings_give_the_logits_of_transformers(tmp_path, changes):
    folder = changed(tmp_path, **changes)
    assert_close(eager_logits(folder, cut(IDS, 33)), transformers_logits(folder, IDS))


@pytest.mark.parametrize("graph", ["fused", "portable"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {**SLIDING, "max_window_layers": 1, "rope_scaling": {"rope_type": "yarn", **YARN}}),
        ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"], "attention_bias": True}),
        ("llama", {"head_dim": 32, "mlp_bias": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    ],
)
def test_settings_reach_the_graph(tmp_path, family, settings, graph):
    folder = make_checkpoint(tmp_path / "in", family, **json.loads(json.dumps(settings)))
    path = export(folder, tmp_path / "out.onnx", "--graph", graph)
    expected = transformers_logits(folder, IDS)
    for size in (1, 3, len(IDS)):
        assert_close(chunked_logits(path, IDS, size), expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_theta": 1e4, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta.*conflicts"),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}}, "conflicts"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "use_sliding_window"),
        ({"model_type": "qwen4"}, "Qwen4"),
        ({"model_type": "mixtral"}, "mixtral"),
        ({"num_experts": 8}, "num_experts"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "TokenClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"layer_norm_eps": 0.5}, "layer_norm_eps"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"scale_attn_weights": False}, "scale_attn_weights"),
        ({"model_type": "llama", "architectures": None, "sliding_window": 64, "use_sliding_window": None}, "no slid"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(checkpoint, changes, named):
    edit_json(checkpoint / "config.json", DERIVED, **changes)
    with pytest.raises(InputError, match=named):
        read_config(checkpoint / "config.json")


def test_a_key_that_cannot_matter_draws_only_a_notice(checkpoint, caplog):
    clean = read_config(checkpoint / "config.json")
    edit_json(checkpoint / "config.json", trained_by="us", unsloth_version="1", logit_scale=1.0, num_experts=0)
    assert read_config(checkpoint / "config.json") == clean
    assert [record.args[1] for record in caplog.records] == ["trained_by"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),  # Qwen3-Coder
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": None, "router_z_loss_coef": 0.001}),
        ("qwen3", {"qk_layernorm": True, "norm_topk_prob": True, "decoder_sparse_step": 1, "num_experts_per_tok": 8}),
        ("qwen2", {"qkv_bias": True, "use_flash_attn": True, "layer_norm_eps": 1e-6, "norm_type": "RMSNorm"}),
        ("llama", {"sliding_window": 2048, "n_layers": 2, "hidden_activation": "silu"}),
    ],
)
def test_keys_that_change_nothing_pass_in_silence(tmp_path, caplog, family, changes):
    folder = changed(tmp_path, family, drop=(), **changes)
    assert_close(eager_logits(folder, [IDS]), transformers_logits(folder, IDS))
    assert not [record for record in caplog.records if record.name == "qwen_export"]


def test_a_key_that_the_tensors_overrule_draws_a_notice(checkpoint, caplog):
    edit_json(checkpoint / "config.json", use_qk_norm=False, mlp_bias=True)
    assert_close(eager_logits(checkpoint, [IDS]), transformers_logits(checkpoint, IDS))
    assert {record.args[1] for record in caplog.records} == {"use_qk_norm", "mlp_bias"}


def test_the_context_ends_where_dual_chunk_attention_begins(checkpoint, caplog):
    edit_json(checkpoint / "config.json", dual_chunk_attention_config={"chunk_size": 512, "local_size": 32})
    assert read_config(checkpoint / "config.json").max_positions == 480
    assert "the context ends at 480" in caplog.text


def test_a_nan_is_refused_as_a_bad_number(checkpoint):
    edit_json(checkpoint / "config.json", rms_norm_eps=float("nan"))
    with pytest.raises(InputError, match="rms_norm_eps is nan: must be a number"):
        read_config(checkpoint / "config.json")


def test_yarn_extends_the_context(checkpoint):
    edit_json(checkpoint / "config.json", DERIVED, rope_scaling={"type": "yarn", "factor": 4.0})
    assert read_config(checkpoint / "config.json").max_positions == 4 * 2048


@pytest.mark.parametrize(("positions", "trained"), [(2048, 2048), (40960, 32768)])
def test_the_yarn_flag_is_qwens_edit_of_the_config(checkpoint, positions, trained):
    path = checkpoint / "config.json"
    edit_json(path, DERIVED, max_position_embeddings=positions)
    flagged = read_config(path, yarn=4.0)
    edit_json(path, rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": trained})
    assert flagged == read_config(path)
    assert flagged.max_positions == 4 * trained
    with pytest.raises(InputError, match="scaled already, by yarn; leave out --yarn"):
        read_config(path, yarn=2.0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"a": 1,}', "line 1"), ("", "not valid JSON"), ("[]", "object"), ('{"a": 1, "a": 2}', "'a' is given twice")],
)
def test_broken_json_names_the_file_and_the_cause(checkpoint, text, cause):
    (checkpoint / "config.json").write_text(text)
    with pytest.raises(InputError, match=f"config.json.*{cause}"):
        read_config(checkpoint / "config.json")
