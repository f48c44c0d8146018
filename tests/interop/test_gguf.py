"""Files that llama.cpp's own converter and quantizer write."""

import json
import shutil
import sys

import llama_cpp
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from adapters import make_adapter
from checkpoints import (
    assert_close,
    chunked_logits,
    data_file,
    edit_json,
    edit_tensors,
    export,
    make_checkpoint,
    some_ids,
    transformers_logits,
)
from mtp_heads import add_mtp_head
from qwen_export.export import ExportJob, _for_quantized_source
from qwen_export.quantize.plan import Converter
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head, mtp_stages
from qwen_export.read.source import download
from qwen_export.read.tensors import MTP
from qwen_export.recipe import Recipe
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from seeing import make_seeing_checkpoint, oracle

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HARD_TEXT = (
    "It's 12345.678,  I'LL  99 go\r\n\n\t  北京。こんにちは 🙂👩‍👩‍👧 e\u0301 Å नमस्ते ไทย ½ ٣٤ x²\u00a0\u2028 "
    "<|im_end|><think> <|im_ <tool_call>a</tool_call> [PAD151700] def f(x):\n    return  x**2  \n\n"
)
QWEN = {"vocab_size": 151936, "eos_token_id": 151645, "hidden_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4, "beta_fast": 8}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192, "rope_theta": 5e5}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FUSED = ["--fuse-qkv", "--fuse-gate-up-exps"]
MODELS = {  # each with its family, its settings, and flags of the converter
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA_3}, FUSED),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}, []),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}}, []),
    "qwen2_moe": ("qwen2_moe", {"mlp_only_layers": [], "shared_expert_intermediate_size": 64}, []),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}, []),
    "qwen3_next": ("qwen3_next", {"shared_expert_intermediate_size": 64}, []),
    "qwen3_5": ("qwen3_5", {"linear_num_value_heads": 6}, []),
    "qwen3_5_moe": ("qwen3_5_moe", {"linear_num_value_heads": 6, "shared_expert_intermediate_size": 64}, FUSED),
}


def with_tokenizer(folder, family):
    """Qwen3's, which the converter knows. For Llama 3 and Qwen3.5, it stands in with their ways of splitting."""
    shutil.copytree(data_file("qwen-tokenizer"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if family.startswith("qwen3_5"):
        edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen3_5Tokenizer")
        return "qwen35"
    if family == "llama":
        pattern = json.loads(tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
        split = pre_tokenizers.Split(Regex(pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.normalizer, tokenizer.model.ignore_merges = normalizers.Sequence([]), True
        tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 151643)])
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(
            folder / "tokenizer_config.json",
            ["add_bos_token"],
            tokenizer_class="PreTrainedTokenizerFast",
            bos_token="<|endoftext|>",
        )
        return "llama-bpe"
    return None


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with each checkpoint as NAME, and its BF16 file as NAME.gguf."""
    root, jobs = tmp_path_factory.mktemp("gguf"), []

    def add(name, family, *flags):
        pattern = with_tokenizer(root / name, family)
        jobs.append(([root / name, "--outfile", root / f"{name}.gguf", "--outtype", "bf16", *flags], pattern))

    for name, (family, settings, flags) in MODELS.items():
        make_checkpoint(root / name, family, torch.bfloat16, **QWEN | settings)
        if "qwen3_5" in family or "next" in family:
            add_mtp_head(root / name)
            edit_tensors(root / name, lambda tensors: {key: each.bfloat16() for key, each in tensors.items()})
        add(name, family, *flags)
    edit_json(root / "qwen3/generation_config.json", do_sample=True, temperature=0.7, top_p=0.8, top_k=20)
    (root / "qwen3/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    make_seeing_checkpoint(root / "qwen3_vl", "qwen3_vl", vocab_size=QWEN["vocab_size"])
    edit_tensors(root / "qwen3_vl", lambda tensors: {key: each.bfloat16() for key, each in tensors.items()})
    add("qwen3_vl", "qwen3_vl")
    jobs.append(([root / "qwen3_vl", "--mmproj", "--outfile", root / "mmproj.gguf"], None))
    for name in ("qwen3-reranker", "embedder"):
        shutil.copytree(root / "qwen3", root / name)
        add(name, "qwen3")
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()]
    (root / "embedder/modules.json").write_text(json.dumps(listed))
    (root / "embedder/1_Pooling").mkdir()
    edit_json(root / "embedder/1_Pooling/config.json", pooling_mode_lasttoken=True, word_embedding_dimension=32)
    edit_json(root / "embedder/tokenizer_config.json", add_eos_token=True)
    jobs.append(([download(SMOLLM2), "--outfile", root / "smollm2.gguf", "--outtype", "bf16"], None))
    llama_cpp.convert(jobs)
    return root


def tokenizer_of(source):
    checkpoint = Checkpoint(str(source))
    metadata = read_assets(checkpoint.folder, checkpoint.config)
    return Tokenizer.from_str(metadata.tokenizer), metadata


@pytest.mark.parametrize("name", [*MODELS, "qwen3_vl"])
def test_bf16_gives_the_logits_and_the_ids_of_transformers(made, name, tmp_path):
    path, ids = export(made / f"{name}.gguf", tmp_path / "out.onnx", "--no-verify"), some_ids(40)
    if name == "qwen3_vl":
        expected = oracle(made / name)(torch.tensor([ids])).logits[0].detach().numpy()
    else:
        expected = transformers_logits(made / name, ids)
    assert_close(chunked_logits(path, ids, 17), expected)
    theirs, model = transformers.AutoTokenizer.from_pretrained(made / name), Model(path)
    assert model.tokenize(HARD_TEXT, raw=True) == theirs.encode(HARD_TEXT)
    chat = [{"role": "user", "content": "Hi"}]
    assert model.tokenize(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert (read_metadata(path).stop_ids, read_metadata(path).sampled_ids) == ([151643, 151645], len(theirs))


def test_smollm2s_ids_are_those_of_its_tokenizer_file(made):
    original = Tokenizer.from_file(str(download(SMOLLM2) / "tokenizer.json"))
    ours, text = tokenizer_of(made / "smollm2.gguf")[0], HARD_TEXT + data_file("wiki.test.raw").read_text()[:200_000]
    assert ours.encode(text).ids == original.encode(text).ids


def test_sampling_and_the_licence_come_from_the_file(made, tmp_path):
    metadata = read_metadata(export(made / "qwen3.gguf", tmp_path / "out.onnx", "--no-verify"))
    assert metadata.sampling == {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
    assert metadata.origin["licence"] == "apache-2.0" and str(made) not in str(metadata.origin)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_the_mtp_head_is_the_checkpoints(made, name):
    ours, theirs = (mtp_stages(mtp_head(Checkpoint(str(made / each), kept=[MTP]))) for each in (f"{name}.gguf", name))
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own.weights, other.weights, check_dtype=False, rtol=0, atol=1e-6)


def test_an_embedder_and_a_reranker(made, tmp_path):
    def both(name, *flags):
        ours = export(made / f"{name}.gguf", tmp_path / f"{name}.onnx", "--no-verify")
        return Model(ours), Model(export(made / name, tmp_path / f"{name}-original.onnx", "--no-verify", *flags))

    assert_close(*(model.embed(["The sky", "é"]) for model in both("embedder")))
    assert_close(*(model.rerank("Why?", ["The sky", "é"]) for model in both("qwen3-reranker", "--task", "rerank")))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("name", ["llama", "qwen3_next", "qwen3_5_moe"])
def test_codes_carry_over_exactly(made, name, kind, tmp_path):
    path = llama_cpp.quantize(made / f"{name}.gguf", tmp_path / "in.gguf", kind)
    checkpoint, original = Checkpoint(str(path)), Checkpoint(str(made / name))
    converter = Converter(checkpoint, Recipe(f"int{kind[1]}", carried=True))
    for stage, unrounded in zip(checkpoint.stages(), original.stages(), strict=True):
        for key, weight in converter.round(stage).weights.items():
            assert torch.equal(weight.float(), stage.weights[key].float()), key
            assert (weight.float() - unrounded.weights[key]).norm() < 0.12 * weight.float().norm(), key


@pytest.mark.parametrize(("kind", "flags"), [("Q8_0", []), ("Q4_0", ["--tensor-type", "ffn_down_exps=q4_1"])])
def test_carried_codes_pass_the_gate(made, kind, flags, tmp_path):
    path = llama_cpp.quantize(made / "qwen3_5_moe.gguf", tmp_path / "in.gguf", kind, *flags)
    metadata = read_metadata(export(path, tmp_path / "out.onnx"))
    assert (metadata.precision, metadata.origin["rounding"]) == (f"int{kind[1]}", "carried over")


def test_carried_codes_pass_the_gate_in_bf16(made, tmp_path):
    path = llama_cpp.quantize(made / "qwen3.gguf", tmp_path / "in.gguf", "Q4_0")
    assert read_metadata(export(path, tmp_path / "out.onnx", "--device", "cuda")).origin["rounding"] == "carried over"


@pytest.mark.parametrize(("kind", "precisions"), [("IQ4_NL", ["int5", "int6"]), ("Q5_0", ["int6", "int8"])])
def test_other_types_get_a_precision_above_their_own(made, kind, precisions, tmp_path):
    checkpoint = Checkpoint(str(llama_cpp.quantize(made / "qwen3.gguf", tmp_path / "in.gguf", kind)))
    jobs = [ExportJob("", tmp_path, precision_is_default=True, may_calibrate=may) for may in (True, False)]
    recipes = [_for_quantized_source(checkpoint, Recipe(), job) for job in jobs]
    assert [(each.precision, each.calibrate) for each in recipes] == list(zip(precisions, [True, False], strict=True))


def test_shards_a_blob_and_a_folder_give_the_same_weights(made, tmp_path):
    llama_cpp.program("gguf-split", "--split-max-tensors", 10, made / "qwen3.gguf", tmp_path / "m")
    shards, blob = sorted(tmp_path.iterdir()), shutil.copy(made / "qwen3.gguf", made / "sha256-0a1b")
    shutil.copy(made / "mmproj.gguf", tmp_path)
    expected = [stage.weights for stage in Checkpoint(str(made / "qwen3")).stages()]
    for source in (shards[0], shards[-1], tmp_path, blob):
        found = [stage.weights for stage in Checkpoint(str(source)).stages()]
        torch.testing.assert_close(found, expected, check_dtype=False, rtol=0, atol=0)
    shards[1].unlink()
    with pytest.raises(InputError, match=f"{shards[1].name}: this shard is missing"):
        Checkpoint(str(shards[0]))


def test_an_adapter_merges_in_and_one_in_gguf_is_refused_as_is_a_projector(made, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", made / "qwen3")
    ours, theirs = (Checkpoint(str(made / name), adapter=str(adapter)).layer(1) for name in ("qwen3.gguf", "qwen3"))
    torch.testing.assert_close(ours.weights, theirs.weights, check_dtype=False)
    converted = tmp_path / "lora.gguf"
    llama_cpp.run(
        sys.executable,
        llama_cpp.SOURCE / "convert_lora_to_gguf.py",
        adapter,
        "--base",
        made / "qwen3",
        "--outfile",
        converted,
    )
    for arguments, words in [
        ([converted], "is a GGUF adapter"),
        ([made / "qwen3.gguf", None, str(converted)], "a GGUF adapter is not read"),
        ([made / "mmproj.gguf"], "is a projector"),
    ]:
        with pytest.raises(InputError, match=words):
            Checkpoint(str(arguments[0]), *arguments[1:])


def test_smollm2_in_q4_k_m_passes_the_gate_and_answers(made, tmp_path, capsys):
    path = export(
        llama_cpp.quantize(made / "smollm2.gguf", tmp_path / "in.gguf", "Q4_K_M"),
        tmp_path / "out.onnx",
        "--no-calibration",
    )
    said = capsys.readouterr().err
    assert "reads as a trained model" in said and "original weights would give a better file" in said
    assert "Paris" in Model(path).generate("What is the capital of France?", max_new_tokens=12, temperature=0).text
