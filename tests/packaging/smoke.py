"""Use an install as a user would, on any system. It needs the runtime and its server, and neither torch nor pytest.

python smoke.py SMOLLM2     # its hub id, or an export of it

Under wine 8, use Python and the C runtime from conda-forge, without _wmi.pyd, and a bcryptprimitives.dll that has
ProcessPrng. Set WINEDLLOVERRIDES=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1=n.
Under QEMU, ONNX Runtime needs an Arm proc/cpuinfo in the folder given as -L.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qwen_runtime import Model
from qwen_runtime.runners.native import library

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_new_tokens": 8}


def command(name, *arguments):
    code = f"import sys; from qwen_runtime.cli.{name} import main; sys.exit(main())"
    return [sys.executable, "-c", code, *map(str, arguments)]


def check_model(given):
    with Model(given, kernels="native", threads=2, context=256) as model, ThreadPoolExecutor() as threads:
        alone = model.generate(QUESTION, **GREEDY)
        assert "Paris" in alone.text, alone.text
        for result in threads.map(lambda prompt: model.generate(prompt, **GREEDY), [QUESTION] * 2):
            assert result.token_ids == alone.token_ids
        assert model.generate(QUESTION, regex="Paris|Rome", **GREEDY).text == "Paris"
    print(f"{library.instruction_set()}: {alone.text} {alone.token_ids}")


def check_redirected_text(given):
    asked = command("generate", given, "--prompt", "Hi", "--regex", "你好", "--context", 256)
    assert subprocess.run(asked, stdout=subprocess.PIPE, check=True).stdout.decode().strip() == "你好"


def check_resume(given):
    with tempfile.TemporaryDirectory() as folder:
        prompts, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        prompts.write_text('"Hi"\n"Hello"\n')
        results.write_text('{"line": 1, "text": "kept"}\n{"line": 2, "te')
        with results.open("a") as output:
            flags = ["--batch", prompts, "--resume", "--max-new-tokens", 1, "--context", 256]
            subprocess.run(command("generate", given, *flags), stdout=output, check=True)
        first, second = map(json.loads, results.read_text().splitlines())
    assert (first["text"], second["line"], len(second["token_ids"])) == ("kept", 2, 1)


def check_server(given):
    with subprocess.Popen(command("serve", given, "--port", 0, "--context", 256), stderr=subprocess.PIPE) as server:
        try:
            address = next(line for line in server.stderr if line.startswith(b"listening on")).split()[-1].decode()
            body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 8}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.terminate()


if __name__ == "__main__":
    for check in (check_model, check_redirected_text, check_resume, check_server):
        check(sys.argv[1])
        print(check.__name__, "passed", flush=True)
