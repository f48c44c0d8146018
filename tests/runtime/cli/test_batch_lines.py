"""What one line of a batch means, and when its result comes."""

import json
import os
import select
import subprocess

import pytest

from checkpoints import export
from qwen_runtime.cli import batch
from qwen_runtime.cli.generate import main


@pytest.fixture
def run(tmp_path, capsys):
    def run(model, lines, *flags):
        data = lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
        (tmp_path / "in.jsonl").write_bytes(data)
        capsys.readouterr()
        status = main([str(model), "--batch", str(tmp_path / "in.jsonl"), *flags])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_null_leaves_the_flag_in_force(run, tiny):
    nulls = dict.fromkeys(["regex", "max_new_tokens", "json_schema", "system", "messages", "a_column"])
    lines = [{"prompt": "a"}, {"prompt": "a"} | nulls, {"prompt": None, "messages": [{"role": "user", "content": "a"}]}]
    status, records = run(tiny, lines, "--regex", "(yes|no){9}", "--max-new-tokens", "5", "--system", "Be brief.")
    assert status == 0
    assert records[0]["text"].startswith(("yes", "no"))
    assert len({(record["text"], record["prompt_tokens"]) for record in records}) == 1


def test_a_null_is_not_given_to_an_embedder(run, export_of):
    nulls = dict.fromkeys(["input", "prompt", "instruction", "dimensions", "prompt_name", "truncate", "query"])
    status, (plain, nulled) = run(export_of("qwen3", "--task", "embed"), [{"text": "a"}, {"text": "a"} | nulls])
    assert status == 0
    assert nulled["embedding"] == pytest.approx(plain["embedding"], abs=1e-6)


def test_a_null_is_not_given_to_a_reranker(run, reranker_source, tmp_path):
    pair, nulls = {"query": "a", "documents": ["b"]}, dict.fromkeys(["instruction", "truncate", "text"])
    status, (plain, nulled) = run(export(reranker_source, tmp_path / "r.onnx", "--no-verify"), [pair, pair | nulls])
    assert status == 0
    assert nulled["scores"] == pytest.approx(plain["scores"], abs=1e-6)


def test_a_line_that_fails_in_an_unforeseen_way_fails_alone(run, tiny, monkeypatch):
    make = batch.make_request
    monkeypatch.setattr(batch, "make_request", lambda model, text, given: make(model, text or float(10**400), given))
    status, records = run(tiny, ["a", "", "b"], "--max-new-tokens", "1")
    assert (status, ["error" in record for record in records]) == (1, [False, True, False])
    assert "OverflowError" in records[1]["error"]


def test_damaged_utf_16_is_named(tiny, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_bytes('"a"\n"\ud83d"\n"b"'.encode("utf-16", "surrogatepass"))
    assert main([str(tiny), "--batch", str(tmp_path / "in.jsonl")]) == 1
    assert "damaged UTF-16 text" in capsys.readouterr().err


def test_an_array_of_requests_is_named_and_one_of_messages_is_a_chat(run, tiny):
    _, (array, chat) = run(tiny, [[{"prompt": "a"}], [{"role": "user", "content": "a"}]], "--max-new-tokens", "1")
    assert "a line of its own" in array["error"]
    assert len(chat["token_ids"]) == 1


def test_an_empty_file_draws_a_notice(tiny, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text("\n")
    assert main([str(tiny), "--batch", str(tmp_path / "in.jsonl")]) == 0
    assert "has no requests" in capsys.readouterr().err


def test_a_pipe_that_stays_open_gets_each_result_when_it_is_due(commands, tiny):
    command = [commands / "ort-generate", tiny, "--batch", "/dev/stdin", "--max-new-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        numbers = []
        for sent, due in [(b'"a"\n', 1), (b"oops\r\n", 1), (b'"b"\n' * 150 + b'"half', 150), (b' a line"\n', 1)]:
            os.write(process.stdin.fileno(), sent)
            for _ in range(due):
                assert select.select([process.stdout], [], [], 60)[0], "it waits for more input"
                numbers.append(json.loads(process.stdout.readline())["line"])
        process.stdin.close()
        assert (process.stdout.read(), process.wait()) == (b"", 1)
    assert numbers == list(range(1, 154))
