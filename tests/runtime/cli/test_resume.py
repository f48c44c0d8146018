"""ort-generate --batch IN --resume >> OUT"""

import json
import subprocess
from contextlib import redirect_stdout

import pytest

from qwen_runtime.cli.generate import main

LINES = ['{"id": "a", "prompt": "a"}', "", "oops", '"b"', '{"id": 7, "prompt": "c"}']


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def resume(tiny, tmp_path, out):
    def run(lines=LINES, mode="a", model=tiny, flags=()):
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        with out.open(mode) as file, redirect_stdout(file):
            return main(
                [str(model), "--batch", str(tmp_path / "in.jsonl"), "--max-new-tokens", "3", "--resume", *flags]
            )

    return run


def results(out):
    return [(record["line"], record.get("text")) for record in map(json.loads, out.read_text().splitlines())]


@pytest.mark.parametrize("mode", ["a", "r+"])
def test_wherever_the_results_are_cut_each_line_ends_with_one(resume, out, mode):
    assert resume() == 1
    whole, expected = out.read_bytes(), results(out)
    assert [line for line, _ in expected] == [1, 3, 4, 5]
    first = whole.index(b"\n")
    for kept in [b"", whole[:4], whole[:first], whole[: first + 1] + bytes(99), whole[:-30], whole]:
        out.write_bytes(kept)
        assert resume(mode=mode) == 1  # the bad line counts, whichever run met it
        assert results(out) == expected
        assert out.read_bytes().startswith(kept[: kept.rfind(b"\n") + 1])  # with their timings, so not run again


def test_a_removed_result_and_an_added_line_are_run(resume, out):
    resume()
    out.write_text("".join(line for line in out.read_text().splitlines(keepends=True) if '"error"' not in line))
    assert resume([line.replace("oops", '"mended"') for line in LINES] + ['"more"']) == 0
    assert [line for line, _ in results(out)] == [1, 4, 5, 3, 6]


@pytest.mark.parametrize(
    ("lines", "added", "words"),
    [
        (['"new"', *LINES], "", "line 1 had the id 'a'"),
        (LINES[:4], "", "one for line 5"),
        (LINES, '{"line": 4}\n', "two for line 4"),
        (LINES, "my notes", "line 5 of the output file"),
    ],
)
def test_results_that_are_not_this_inputs_are_refused_and_kept(resume, out, capsys, lines, added, words):
    resume()
    out.write_text(before := out.read_text() + added)
    assert resume(lines) == 1
    assert words in capsys.readouterr().err
    assert out.read_text() == before


def test_a_changed_prompt_flag_or_model_is_named(resume, out, export_of, tmp_path, capsys):
    resume(LINES[:4])
    before = out.read_text()
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    for change, words in [
        ({"lines": [line.replace('"b"', '"B"') for line in LINES]}, "line 4 of the input changed"),
        ({"flags": ["--temperature", "1"]}, "--temperature changed"),
        ({"flags": ["--max-new-tokens", "4", "--cache-type", "int8"]}, "--cache-type and --max-new-tokens changed"),
        ({"flags": ["--chat-template", str(template)]}, "the model or its template changed"),
        ({"model": export_of("qwen3", "--precision", "int8")}, "the model or its template changed"),
    ]:
        assert resume(**change) == 1
        assert words in capsys.readouterr().err and out.read_text() == before
    resume([line.replace(": ", ":") for line in LINES], flags=["--threads", "1", "--slots", "2", "--no-speculate"])
    assert len(results(out)) == 4


def test_output_that_cannot_be_resumed_is_pointed_out(resume, tiny, capsys):
    resume(mode="w")
    assert "> empties the file" in capsys.readouterr().err
    assert main([str(tiny), "--batch", "in.jsonl", "--resume"]) == 1
    assert "add >> FILE" in capsys.readouterr().err
    assert main([str(tiny), "--prompt", "a", "--resume"]) == 2


def test_a_batch_is_resumed_once_it_is_killed_and_no_sooner(resume, commands, tiny, out, capsys):
    command = [commands / "ort-generate", tiny, "--batch", "/dev/stdin", "--max-new-tokens", "3"]
    with out.open("w") as file, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, bufsize=0) as process:
        process.stdin.write(LINES[0].encode() + b"\n")
        while not out.stat().st_size:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        assert resume() == 1
        assert "still writing" in capsys.readouterr().err
        process.kill()
    resume()
    assert [line for line, _ in results(out)] == [1, 3, 4, 5]
