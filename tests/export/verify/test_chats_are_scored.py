"""ort-eval and calibration on the files that fine-tunes are trained on."""

import json

import pytest
import torch
import transformers

from adapters import make_adapter
from checkpoints import export, transformers_logits
from qwen_export.cli.evaluate import main as evaluate
from qwen_runtime.for_export import tokenize_file
from qwen_runtime.format.modelfile import read_metadata

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]


@pytest.fixture
def figures(tiny, tmp_path, capsys):
    def run(text, *flags, name="chats.jsonl"):
        (tmp_path / name).write_text(text)
        status = evaluate([str(part) for part in (tiny, "--text", tmp_path / name, "--json", *flags)])
        return capsys.readouterr().err if status else json.loads(capsys.readouterr().out)

    return run


def test_only_the_answers_are_scored_in_every_form(figures, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer.apply_chat_template([QUESTION, ANSWER], return_dict=False)[:-1]
    count = len("Because.") + 1
    loss = torch.nn.functional.cross_entropy(
        torch.from_numpy(transformers_logits(checkpoint, ids))[-count - 1 : -1], torch.tensor(ids[-count:])
    )
    records = [{"messages": [QUESTION, ANSWER]}, {"conversations": SHAREGPT}, [QUESTION, ANSWER]]
    records += [
        {"prompt": "Why?", "completion": "Because."},
        {"instruction": "Why?", "input": "", "output": "Because."},
    ]
    lines = "\n".join(map(json.dumps, records))
    for found in (figures(lines), figures(lines, name="a.txt"), figures(json.dumps(records, indent=1), name="a.json")):
        assert found == {"tokens": 5 * count, "perplexity": pytest.approx(float(loss.exp()), rel=1e-4)}
    assert figures(json.dumps({"messages": [QUESTION, ANSWER] * 2}))["tokens"] == 2 * count
    assert figures(lines, "--windows", 1, "--window-size", 24)["tokens"] == 12


def test_other_records_are_text_or_are_refused(figures):
    assert figures('{"text": "some words"}\n{"text": "more"}') == figures("some words\n\nmore", name="a.txt")
    assert figures("[Verse 1]\n{braces} in prose", name="a.txt")["tokens"] > 0
    assert "record 1 is no chat" in figures('{"question": "Why?"}')
    assert "record 2 is not a JSON object" in figures('{"text": "a"}\noops')
    assert "no assistant's turn" in figures(json.dumps([QUESTION]))


def test_an_adapter_is_scored_against_its_merged_reference(figures, tiny, checkpoint_of, tmp_path, capsys):
    source, chat = make_adapter(tmp_path / "lora", checkpoint_of("qwen3")), json.dumps({"messages": [QUESTION, ANSWER]})
    adapter = export(source, tmp_path / "it.adapter", "--for", tiny, "--no-verify")
    assert abs(figures(chat, "--reference", source, "--adapter", adapter)["kl"]) < 1e-6
    assert figures(chat, "--reference", source)["kl"] > 1e-3


def test_calibration_reads_chats_through_the_template(tiny, model, tmp_path):
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [QUESTION, ANSWER]}))
    assert tokenize_file(file, read_metadata(tiny)) == model.tokenize([QUESTION, ANSWER])[: -len("\n_assistant\n")]
