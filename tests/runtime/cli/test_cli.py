"""ort-generate as a real process."""

import json
import os
import resource
import signal
import subprocess

import pytest

from qwen_runtime.cli.generate import main

LONG = ["--temperature", "1", "--seed", "0", "--ignore-eos", "--max-new-tokens", "2000"]


@pytest.fixture
def command(commands, tiny):
    return [commands / "ort-generate", tiny]


def test_text_alone_goes_to_standard_output(command, model):
    done = subprocess.run([*command, "--max-new-tokens", "9"], input=b"hi\n", capture_output=True, check=True)
    assert done.stdout.decode() == model.generate("hi", max_new_tokens=9).text + "\n"
    assert b"9 new tokens" in done.stderr


@pytest.mark.parametrize("saved", ["é\nb", "é\nb\n", "\ufeffé\r\nb\r\n", "é\rb"])
def test_a_prompt_file_as_editors_save_it(tiny, tmp_path, capsys, model, saved):
    (tmp_path / "prompt").write_bytes(saved.encode())
    assert main([str(tiny), "--prompt-file", str(tmp_path / "prompt"), "--max-new-tokens", "4", "--json"]) == 0
    result, expected = json.loads(capsys.readouterr().out), model.generate("é\nb", max_new_tokens=4)
    assert (result["prompt_tokens"], result["token_ids"]) == (expected.prompt_tokens, expected.token_ids)
    assert result.keys() >= {"text", "finish_reason", "prefill_seconds", "decode_seconds"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_prompt_file_in_another_encoding_is_named(tiny, tmp_path, capsys, encoding):
    (tmp_path / "prompt").write_bytes("café".encode(encoding))
    assert main([str(tiny), "--prompt-file", str(tmp_path / "prompt")]) == 1
    assert "save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", "hi", "--top-p", "2"], "top_p"),
        (["--prompt", "hi", "--threads", "0"], "threads"),
        (["--prompt-ids", "1,x"], "--prompt-ids"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--prompt", "hi", "--context", "4"], "context of 4"),
    ],
)
def test_bad_input_gets_one_line(command, flags, words):
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode in (1, 2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert words in done.stderr


def test_a_100_mb_prompt_is_refused_under_caps_on_memory_and_time(command, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (300 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    (tmp_path / "prompt").write_bytes(b"word " * 20_000_000)
    done = subprocess.run(
        [*command, "--prompt-file", tmp_path / "prompt"],
        capture_output=True,
        text=True,
        preexec_fn=cap,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.returncode == 1
    assert "100000000 bytes, and the limit is 2097152" in done.stderr


def test_a_cp1252_pipe(command):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*command, "--prompt", "hi", *LONG], capture_output=True, env=environment)
    assert done.returncode == 0
    assert b"?" in done.stdout


@pytest.mark.parametrize(
    ("disturb", "status"), [(lambda p: p.stdout.close(), 141), (lambda p: p.send_signal(signal.SIGINT), 130)]
)
def test_a_closed_pipe_and_ctrl_c(command, disturb, status):
    with subprocess.Popen(
        [*command, "--prompt", "hi", *LONG],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.read(1)
        disturb(process)
        assert process.stderr.read().strip() == b""
        assert process.wait() == status
