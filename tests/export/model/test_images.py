"""Preprocessing, the tower, prefill and cached decoding with images, against transformers."""

import shutil

import numpy as np
import pytest
import torch

from checkpoints import assert_close, edit_json, export, growing_cache_logits, some_ids
from qwen_export.cli import main
from qwen_export.model import rope
from qwen_export.model.ops.base import Ops
from qwen_export.model.tower import Tower
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.source import download
from qwen_runtime import InputError, Model
from qwen_runtime.engine.request import Request
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners import sight
from qwen_runtime.text.images import ImageReader
from qwen_runtime.text.pictures import decode
from scripted import finish, start
from seeing import oracle, picture, processed, transformers_answer, user

GREEDY = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
INT8 = ("--precision", "int8")
EXACT = [("qwen3_5",), ("qwen3_5_moe",), ("qwen3_vl",), ("qwen3_vl", "--graph", "portable")]
CHATS = {
    "wide": [user(picture(70, 200), "What is it?")],
    "two images": [user("This", picture(130, 60, 1), "or", picture(64, 96, 2))],
    "a later turn": [user("Hi"), {"role": "assistant", "content": "Hello"}, user(picture(100, 170, 3), "And?")],
    "cut by a chunk": [user("x" * 230, picture(300, 200, 4), "Well?")],
}


def answer_with_logits(model, messages, count, monkeypatch):
    rows, advance = [], Request.advance
    with monkeypatch.context() as patch:
        patch.setattr(
            Request, "advance", lambda request, row: rows.append(row.logits().copy()) or advance(request, row)
        )
        return model.generate(messages, max_new_tokens=count, **GREEDY).token_ids, np.array(rows)


@pytest.mark.parametrize("size", [(64, 64), (80, 112), (48, 500), (333, 77), (9, 14), (1, 150)])
def test_preprocessing_and_the_tower(seeing_source, seeing_export, size, kernels):
    source, path = seeing_source("qwen3_vl"), seeing_export("qwen3_vl")
    expected = processed(source, [picture(*size)])
    pixels, _ = decode(picture(*size), ImageReader(read_metadata(path)).scaling, "it")
    config = Checkpoint(str(source), kept=["vision"]).config
    blocks = torch.tensor(pixels).unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    patches = Tower(config.vision, Ops(config)).patches(blocks)[0]
    assert_close(patches, expected["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 0].flatten(1))
    with torch.no_grad():
        features = oracle(source).model.visual(expected["pixel_values"], expected["image_grid_thw"])
    rows = Model(path, kernels=kernels)._loaded.viewer.tower.run(pixels)
    assert_close(rows, torch.cat([features.pooler_output, *features.deepstack_features], 1))


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("kind", EXACT, ids=" ".join)
def test_prefill_and_decoding(seeing_source, seeing_export, monkeypatch, kind, chat):
    messages = CHATS[chat]
    ids, tokens, logits = transformers_answer(seeing_source(kind[0]), messages, 6)
    for kernels in ["stock"] if "portable" in kind else ["stock", "native"]:
        model = Model(seeing_export(*kind), kernels=kernels)
        assert model.tokenize(messages) == ids
        answer, rows = answer_with_logits(model, messages, 6, monkeypatch)
        assert_close(rows, logits)
        assert answer == tokens


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_quantized_files(seeing_source, seeing_export, monkeypatch, family, kernels):
    model = Model(seeing_export(family, *INT8), kernels=kernels)
    for messages in CHATS.values():
        [expected], [actual] = (
            transformers_answer(seeing_source(family), messages, 1)[2],
            answer_with_logits(model, messages, 1, monkeypatch)[1],
        )
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_a_batch_of_images_and_text(seeing_export, kernels):
    """Two are as long as each other, so they decode at one place in the cache and at different positions."""
    path = seeing_export("qwen3_vl")
    prompts = [[user(picture(64, 192))], [user(picture(96, 128))], "Hi", *CHATS.values()]
    model, alone = Model(path, kernels=kernels), Model(path, kernels=kernels)
    requests = [start(model, prompt, max_new_tokens=12, **GREEDY) for prompt in prompts]
    assert finish(model, *requests) == [
        alone.generate(prompt, max_new_tokens=12, **GREEDY).token_ids for prompt in prompts
    ]


@pytest.mark.parametrize("kind", EXACT, ids=" ".join)
def test_a_host_that_knows_only_text(seeing_source, seeing_export, kind):
    ids = some_ids(9)
    with torch.no_grad():
        expected = oracle(seeing_source(kind[0]))(torch.tensor([ids])).logits[0]
    assert_close(growing_cache_logits(seeing_export(*kind), [ids[:8], ids[8:]]), expected)


def test_without_the_flag_the_notice_names_it_and_text_is_the_same(seeing_source, seeing_export, tmp_path, caplog):
    blind = Model(export(seeing_source("qwen3_vl"), tmp_path / "out.onnx", *INT8, "--no-verify"))
    assert "vision tensors are skipped; --images keeps them" in caplog.text
    np.testing.assert_array_equal(
        blind.logits(some_ids(9)), Model(seeing_export("qwen3_vl", *INT8)).logits(some_ids(9))
    )
    with pytest.raises(InputError, match="exported with --images"):
        blind.generate(CHATS["wide"])


def test_a_calibrated_compact_file(seeing_export):
    path = seeing_export("qwen3_vl", "--precision", "int6", "--quick-calibration", "--compact")
    assert read_metadata(path).verification["images"]["tower_error"] < 0.05
    ordinary = Model(seeing_export("qwen3_vl", *INT8))
    first = [each.generate(CHATS["wide"], max_new_tokens=1, logprobs=0, **GREEDY) for each in (Model(path), ordinary)]
    assert first[0].logprobs == pytest.approx(first[1].logprobs, abs=0.2)


def half_pixel_stretch(tower, count):
    side = tower.vision.table_side
    places = ((torch.arange(count) + 0.5) * side / count - 0.5).clamp(0, side - 1)
    return (1 - (places.unsqueeze(1) - torch.arange(side)).abs()).clamp(min=0)


def changed_sight(change):
    def faulty(images, start, count, right=sight.sight_of):
        return (seen := right(images, start, count))._replace(offsets=change(seen.offsets, count))

    return faulty


FAULTS = {
    "corners not aligned": (Tower, "stretch", half_pixel_stretch, "the tower's definition"),
    "the tower's axes swapped": (
        Tower,
        "rope_tables",
        lambda *given, right=Tower.rope_tables: [table.roll(table.shape[1] // 2, 1) for table in right(*given)],
        "the tower's definition",
    ),
    "the decoder's axes swapped": (
        rope.Rope,
        "axes",
        lambda *given, right=rope.Rope.axes: [-axis % 3 for axis in right(*given)],
        "diverge",
    ),
    "the runtime's axes swapped": (
        sight,
        "sight_of",
        changed_sight(lambda offsets, _: offsets[:, [0, 2, 1]]),
        "diverge",
    ),
    "decoding from the cache's length": (
        sight,
        "sight_of",
        changed_sight(lambda offsets, count: offsets * (count > 1)),
        "diverge",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gate_refuses(seeing_source, tmp_path, monkeypatch, capsys, fault):
    *patch, words = FAULTS[fault]
    monkeypatch.setattr(*patch)
    assert main([str(seeing_source("qwen3_5")), str(tmp_path / "out.onnx"), "--images", *INT8]) == 1
    assert words in capsys.readouterr().err.partition("verification failed")[2]


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "qwen2_5_vl"}, "Qwen2.5-VL"),
        ("config.json", {"vision_config": None}, "vision_config"),
        ("config.json", {"vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ("preprocessor_config.json", {"patch_size": 14}, "patch_size"),
        ("preprocessor_config.json", {"resample": 2}, "bicubic"),
        ("preprocessor_config.json", {"image_std": 0}, "image_std"),
        ("preprocessor_config.json", None, "preprocessor_config.json: missing"),
    ],
)
def test_refusals(seeing_source, tmp_path, capsys, file, changes, words):
    source = shutil.copytree(seeing_source("qwen3_5"), tmp_path / "source")
    edit_json(source / file, **changes) if changes else (source / file).unlink()
    assert main([str(source), str(tmp_path / "out.onnx"), "--images"]) == 1
    assert words in capsys.readouterr().err


def test_real_weights(tmp_path):
    try:
        source = download("Qwen/Qwen3.5-0.8B")
    except InputError as error:
        pytest.skip(str(error))
    messages = [user(picture(200, 330), "Which colours do you see?")]
    ids, tokens, _ = transformers_answer(source, messages, 8)
    model = Model(export(source, tmp_path / "out.onnx", "--images"))
    assert model.tokenize(messages) == ids
    assert model.generate(messages, max_new_tokens=8, presence_penalty=0, **GREEDY).token_ids == tokens
