"""ort-generate at a terminal, and over a file of prompts."""

import json
import os
import signal

import pexpect

from qwen_runtime.cli import batch
from qwen_runtime.cli.generate import main


def open_chat(commands, tiny, *flags):
    chat = pexpect.spawn(
        str(commands / "ort-generate"),
        [str(tiny), *flags],
        env=os.environ | {"TERM": "dumb"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    chat.expect("> $")
    return chat


def test_line_editing_and_a_full_context(commands, tiny):
    chat = open_chat(commands, tiny, "--context", "40", "--ignore-eos")
    chat.sendline("hi")
    chat.expect("context of 40 tokens is full")
    chat.expect("> $")
    chat.sendline("more")
    chat.expect("The context is full.*--context")
    chat.sendline("clear\x01/")  # Ctrl-A goes to the start of the line
    chat.expect("cleared")
    chat.expect("> $")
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
        chat.expect("> $")
    chat.sendline("/exit")
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_a_batch_keeps_its_order_and_survives_bad_lines(tiny, model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(batch, "MAX_LINE_BYTES", 200)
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
