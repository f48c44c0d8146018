"""What all five commands share."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from qwen_export.cli.export import main as export_onnx
from qwen_runtime.cli.generate import main as generate
from qwen_runtime.cli.info import main as info

COMMANDS = ["export-onnx", "ort-generate", "ort-serve", "ort-bench", "ort-eval"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_by_topic_and_does_not_import_torch(commands, name):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", commands / name, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert ("\nPrecision:\n" if name == "export-onnx" else "\nModel:\n") in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert "torch" not in imported


def test_version(commands):
    done = subprocess.run([commands / "ort-serve", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"ort-serve {metadata.version('qwen-onnx')}\n"


def test_completion(commands):
    asked = {"_EXPORT_ONNX_COMPLETE": "bash_complete", "COMP_WORDS": "export-onnx --precision in", "COMP_CWORD": "2"}
    done = subprocess.run([commands / "export-onnx"], capture_output=True, text=True, env=os.environ | asked)
    assert done.stdout.split() == ["plain,int8", "plain,int6", "plain,int5", "plain,int4"]


@pytest.mark.parametrize("flags", [[], ["m.onnx", "--prom", "a"], ["m.onnx", "--prompt", "", "--prompt-ids", "1"]])
def test_a_usage_error_is_one_line_and_status_2(commands, flags):
    done = subprocess.run([commands / "ort-generate", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_info_needs_no_weights(export_of, tmp_path, capsys):
    graph = str(shutil.copy(export_of("qwen3", "--precision", "int8"), tmp_path))
    assert info([graph, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["task"], facts["precision"], facts["origin"]["family"]) == ("generate", "int8", "qwen3")
    assert info([graph]) == 0
    assert re.search(rf"kl +{facts['verification']['kl']:.3g}\n", capsys.readouterr().out)
    assert info([__file__]) == 1


def test_the_last_of_a_repeated_flag_wins_with_one_notice(tiny, capsys):
    flags = "--prompt a --max-new-tokens 9 --think --stop zz --stop yy --json --json --no-think --max-new-tokens=2"
    assert generate([str(tiny), *flags.split()]) == 0
    output = capsys.readouterr()
    assert len(json.loads(output.out)["token_ids"]) == 2
    assert (
        output.err == "ort-generate: --max-new-tokens, --think/--no-think: given more than once; only the last counts\n"
    )


def test_the_exporter_notices_a_repeated_flag_too(tmp_path, capsys):
    export_onnx([str(tmp_path), str(tmp_path / "out.onnx"), "--precision", "int8", "--precision", "int4"])
    assert "export-onnx: --precision: given more than once" in capsys.readouterr().err
