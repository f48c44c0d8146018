"""What all five commands share."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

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
    assert done.stdout.split() == ["plain,int8", "plain,int4"]


@pytest.mark.parametrize("flags", [[], ["m.onnx", "--prom", "a"], ["m.onnx", "--prompt", "", "--prompt-ids", "1"]])
def test_a_usage_error_is_one_line_and_status_2(commands, flags):
    done = subprocess.run([commands / "ort-generate", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
