"""llama.cpp's own converter and programs, which `make test-interop` fetches."""

import json
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "build/llama.cpp"
# One process converts all, since it takes seconds to start. It knows a splitting pattern by a hash of the ids that the
# real tokenizer gives, so it is told the name for a vocabulary that stands in for one.
_CONVERT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import convert_hf_to_gguf
from conversion.base import TextModel
recognize = TextModel.get_vocab_base_pre
for sys.argv[1:], pattern in json.loads(sys.argv[2]):
    TextModel.get_vocab_base_pre = (lambda *_: pattern) if pattern else recognize
    convert_hf_to_gguf.main()
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1500:]


def convert(jobs):
    """Each has its arguments, and perhaps the name of its pattern."""
    run(sys.executable, "-c", _CONVERT, SOURCE, json.dumps(jobs, default=str))


def program(name, *arguments):
    run(SOURCE.with_name("llama.cpp.tools") / f"bin/llama-{name}", *arguments)


def quantize(source, out, kind, *flags):
    program("quantize", *flags, source, out, kind, 1)
    return out
