"""The check that does not rest on the reader: a trained model must predict text, and any other may go on."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from checkpoints import edit_json, edit_tensors, export
from misreads import DOUBTFUL, SOUND, WRECKED, misreading
from qwen_export.cli import main
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.source import download
from qwen_export.verify import trained
from qwen_export.verify.original import run_original
from qwen_export.verify.prediction import check_prediction
from qwen_export.verify.probe import probe_ids
from qwen_runtime import InputError, QwenOnnxError
from qwen_runtime.format.modelfile import read_metadata

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol():
    try:
        return download(SMOL)
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def wordy(checkpoint):
    """A random model with whole words for tokens: each related pair has ids 2n and 2n + 1."""
    words = [*trained._RELATED.replace("/", " ").split(), "?"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "tokenizer_config.json").unlink()
    return checkpoint


def pair_up(folder, table):
    def change(tensors):
        tensors[table][1:64:2] += tensors[table][0:64:2]

    edit_tensors(folder, change)
    return folder


def checked(folder, **options):
    source = Checkpoint(str(folder), **options)
    assets = read_assets(source.folder, source.config)
    return check_prediction(source, assets, run_original(source, probe_ids(assets)))


def test_the_figure_of_a_sound_model_is_stored(real_export):
    assert read_metadata(real_export(SMOL, "int8")[1]).verification["tokens_predicted"] > 0.6


@pytest.mark.parametrize("name", ["zero points 1 too high, feed-forward only", "query heads moved by one"])
def test_a_misread_model_is_refused(smol, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(Checkpoint, "read", misreading(*WRECKED[name]))
    assert main([str(smol), str(tmp_path / "out.onnx"), "--precision", "int4"]) == 1
    assert "misread" in (said := capsys.readouterr().err) and "calibration" not in said
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "warns"), [("rounded to nearest in 4 bits", False), (*DOUBTFUL, True)])
def test_rounding_passes_and_a_partial_misreading_warns(smol, monkeypatch, capsys, name, warns):
    monkeypatch.setattr(Checkpoint, "read", misreading(*(SOUND | DOUBTFUL)[name]))
    assert checked(smol) is not None
    assert ("WARNING" in capsys.readouterr().err) == warns


def random_adapter(folder, rows, columns):
    folder.mkdir()
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=8, lora_alpha=8, target_modules=["o_proj"])
    stem, generator = "base_model.model.model.layers.0.self_attn.o_proj", torch.Generator().manual_seed(0)
    shapes = {f"{stem}.lora_A.weight": (8, columns), f"{stem}.lora_B.weight": (rows, 8)}
    factors = {name: 3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")
    return str(folder)


def test_an_untrained_adapter_on_a_sound_base_goes_on_with_a_warning(smol, tmp_path, capsys):
    assert checked(smol, adapter=random_adapter(tmp_path / "adapter", 576, 576)) < 0.3
    assert "its base alone predicts well" in capsys.readouterr().err


def test_an_adapter_does_not_excuse_its_base(wordy, tmp_path):
    with pytest.raises(QwenOnnxError, match="misread"):
        checked(pair_up(wordy, "lm_head.weight"), adapter=random_adapter(tmp_path / "adapter", 64, 64))


@pytest.mark.parametrize("table", ["model.embed_tokens.weight", "lm_head.weight"])
def test_either_table_shows_training(wordy, table):
    with pytest.raises(QwenOnnxError, match="--no-prediction-check"):
        checked(pair_up(wordy, table))


def test_one_flag_lets_an_unusual_model_through_the_rest_of_the_gate(wordy, tmp_path):
    path = export(pair_up(wordy, "lm_head.weight"), tmp_path / "out.onnx", "--no-prediction-check")
    figures = read_metadata(path).verification
    assert figures["passed"] and "tokens_predicted" not in figures


def test_an_untrained_model_goes_on_with_a_notice(wordy, capsys):
    assert checked(wordy) is None
    assert "the model is untrained" in capsys.readouterr().err


def test_an_embedder_need_not_predict(wordy, capsys):
    assert checked(pair_up(wordy, "model.embed_tokens.weight"), task="embed") is None
    assert "made to embed" in capsys.readouterr().err


def test_without_words_there_is_only_a_notice(checkpoint, tmp_path, capsys):
    assert checked(checkpoint) is None
    assert "too few English words" in capsys.readouterr().err
    bare = shutil.copytree(checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert checked(bare) is None
    assert "there is no tokenizer" in capsys.readouterr().err
