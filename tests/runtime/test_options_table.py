"""Options are declared once. The types, the flags and the manual follow that table; tests/library holds the library."""

import dataclasses
import inspect
import re
from pathlib import Path

from qwen_runtime import GenerateOptions, Model
from qwen_runtime.cli.generate import _command
from qwen_runtime.options import Options

REFERENCE = Path(__file__).parents[2] / "docs/reference/options.md"
OPTIONS = {option.name: option for option in dataclasses.fields(Options)}


def documented(section):
    table = REFERENCE.read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)}


def test_the_types_and_the_manual_name_every_option():
    assert GenerateOptions.__optional_keys__ == documented("Generating") == OPTIONS.keys()
    assert documented("Loading") == inspect.signature(Model).parameters.keys() - {"path"}


def test_a_flag_that_is_not_given_leaves_its_option_alone():
    given = _command.make_context("ort-generate", ["out.onnx"]).params
    assert given.keys() & OPTIONS.keys() == {name for name, option in OPTIONS.items() if option.metadata["topic"]}
    assert Options.resolve({}, {name: given[name] for name in given.keys() & OPTIONS.keys()}) == Options()
