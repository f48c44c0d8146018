"""ort-generate at a terminal, and over a file of prompts."""

import json
import os
import signal
import subprocess

import pexpect
import pytest

from qwen_runtime.cli import batch
from qwen_runtime.cli.generate import main
from schemas import SCHEMA, chain_of_references

PROMPT = r"\x1b\[\?2004h.*>"  # bracketed paste is turned on, and then the prompt is drawn


def open_chat(commands, tiny, *flags):
    chat = pexpect.spawn(
        str(commands / "ort-generate"),
        [str(tiny), *flags],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    chat.expect(PROMPT)
    return chat


def test_a_pasted_block_is_one_turn_and_history_lasts(commands, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("QWEN_ONNX_HISTORY", str(history := tmp_path / "new/history"))
    chat = open_chat(commands, tiny, "--context", "40")
    chat.sendline("/help")
    chat.expect("pasted block")
    chat.expect(PROMPT)
    chat.sendline("\x1b[200~" + "line\n" * 9 + "end\x1b[201~")
    chat.expect("the prompt has 67 tokens")
    chat.close()
    assert history.stat().st_mode & 0o077 == 0
    chat = open_chat(commands, tiny, "--context", "40")
    chat.sendline("\x1b[A")
    chat.expect("the prompt has 67 tokens")
    chat.close()


@pytest.mark.parametrize("name", ["/dev/full", "/dev/null/history"])  # one opens and takes no byte; one cannot open
def test_a_history_that_cannot_be_written_draws_one_notice(commands, tiny, monkeypatch, name):
    monkeypatch.setenv("QWEN_ONNX_HISTORY", name)
    chat, shown = open_chat(commands, tiny), b""
    for line in ("/clear", "/help", "\x1b[A"):  # what was typed can still be recalled
        chat.sendline(line)
        chat.expect("cleared" if line == "/clear" else "pasted block")
        shown += chat.before
        chat.expect(PROMPT)
    chat.close()
    assert (shown.count(b"not kept for later chats"), b"Traceback" in shown) == (1, False)


def test_a_long_prompt_shows_progress_at_a_terminal_only(commands, tiny):
    arguments = [str(tiny), "--prompt", "a" * 900, "--max-new-tokens", "1"]
    pexpect.spawn(str(commands / "ort-generate"), arguments).expect("reading the prompt.*/919")
    assert b"reading" not in subprocess.run([commands / "ort-generate", *arguments], capture_output=True).stderr


def test_line_editing_and_a_full_context(commands, tiny):
    chat = open_chat(commands, tiny, "--context", "40", "--ignore-eos")
    chat.sendline("hi")
    chat.expect("context of 40 tokens is full")
    chat.expect(PROMPT)
    chat.sendline("more")
    chat.expect("The context is full, so the oldest turn is dropped")
    chat.expect("context of 40 tokens is full")
    chat.expect(PROMPT)
    chat.sendline("x" * 40)
    chat.expect("too long: the prompt has 59 tokens.*--context")
    chat.sendline("again")  # what was too long has cost no turn
    chat.expect("the oldest turn is dropped")
    chat.expect("context of 40 tokens is full")
    chat.expect(PROMPT)
    chat.sendline("clear\x01/")  # Ctrl-A goes to the start of the line
    chat.expect("cleared")
    chat.expect(PROMPT)
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_ctrl_c_stops_the_answer_and_not_the_chat(commands, tiny):
    chat = open_chat(commands, tiny, "--regex", "(zz[a-y])*END.{2000}", "--max-new-tokens", "2000")
    for _ in range(2):
        chat.sendline("hi")
        chat.expect("zz|END")
        chat.sendintr()
        chat.expect("Stopped")
        chat.expect(PROMPT)
    chat.sendline("/exit")
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_a_batch_keeps_its_order_and_survives_bad_lines(tiny, model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(batch, "MAX_LINE_CHARACTERS", 200)
    good = [{"id": f"n{n}", "prompt": f"é {n}", "max_new_tokens": 40 - n, "seed": n} for n in range(40)]
    bad = [b"{oops", b'"\xe9"', b'{"prompt": "a", "colour": 1}', b'{"prompt": [999]}', b"{}", b"null", b"7" * 999]
    lines = [json.dumps(line, ensure_ascii=False).encode() for line in good]
    lines[1:1] = bad
    lines += [b"", b'"bare"', b'{"messages": [{"role": "user", "content": "bare"}]}']
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))

    flags = ["--batch", str(tmp_path / "in.jsonl"), "--temperature", "1", "--max-new-tokens", "5", "--seed", "0"]
    assert main([str(tiny), *flags, "--slots", "2"]) == 1
    output = capsys.readouterr()
    records = [json.loads(line) for line in output.out.splitlines()]
    assert [record["line"] for record in records] == [*range(1, 48), 49, 50]
    assert [record["line"] for record in records if "error" in record] == list(range(2, 9))
    assert "49/49" in output.err
    assert records[-1]["token_ids"] == records[-2]["token_ids"]
    for line, record in zip(good, [record for record in records if "id" in record], strict=True):
        solo = model.generate(line["prompt"], temperature=1, max_new_tokens=line["max_new_tokens"], seed=line["seed"])
        assert (record["id"], record["text"]) == (line["id"], solo.text)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8-sig", "\n")])
def test_batch_files_and_schemas_as_other_programs_save_them(tiny, model, tmp_path, capsys, encoding, newline):
    (tmp_path / "in.jsonl").write_text('{"prompt": "é\u2028"}\n\n{"prompt": "b"}\n', encoding, newline=newline)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=1, ensure_ascii=False), encoding, newline=newline)
    assert main([str(tiny), "--batch", str(tmp_path / "in.jsonl"), "--json-schema", str(tmp_path / "schema.json")]) == 0
    texts = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert texts == [model.generate(prompt, json_schema=SCHEMA).text for prompt in ("é\u2028", "b")]


def test_every_record_is_valid_json_and_a_ruinous_line_costs_no_other(tiny, tmp_path, capsys):
    lines = ['{"id": NaN, "prompt": "a"}', '{"id": [1e999], "prompt": "a"}', '"a"']
    lines += [json.dumps({"prompt": "a", "json_schema": chain_of_references(1500)}), '"b"']
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert main([str(tiny), "--batch", str(tmp_path / "in.jsonl"), "--max-new-tokens", "1"]) == 1
    records = [json.loads(line, parse_constant=pytest.fail) for line in capsys.readouterr().out.splitlines()]
    assert ["error" in record for record in records] == [True, True, False, True, False]


@pytest.mark.parametrize(("flags", "notices"), [("--prompt Summarize.", 1), ("--prompt-file /dev/stdin", 0)])
def test_a_pipe_beside_a_prompt_draws_a_notice_and_stays_unread(commands, tiny, flags, notices):
    command = f"echo notes | {{ {commands / 'ort-generate'} {tiny} {flags} --max-new-tokens 1 > /dev/null; cat; }}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True, check=True)
    assert (done.stderr.count("--system"), done.stdout) == (notices, "notes\n" * notices)
