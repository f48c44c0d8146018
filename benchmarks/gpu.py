"""A GPU's rates at 1 and 32 streams, or the dispatches that a token takes on WebGPU.

    python benchmarks/gpu.py rates MODEL.onnx cuda|webgpu
    python benchmarks/gpu.py dispatches MODEL.onnx

Dispatches can be counted on a software driver too. Its rates say nothing.
"""

import asyncio
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from unittest.mock import patch

from qwen_runtime import Model

PLAIN = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "speculate": False}
PROMPT, STEPS, ROUNDS = 128, 128, 3
MARK = "the decoding step"


def rates(path, device):
    model = Model(path, device=device, slots=32, context=PROMPT + STEPS + 1)

    async def together(streams):
        prompts = [random.choices(range(model.info.vocab_size), k=PROMPT) for _ in range(streams)]
        started = time.perf_counter()
        results = await asyncio.gather(*(model.agenerate(ids, max_new_tokens=STEPS + 1, **PLAIN) for ids in prompts))
        overall = streams * (STEPS + 1) / (time.perf_counter() - started)
        return statistics.median(STEPS / result.decode_seconds for result in results), overall

    for streams in (1, 32):
        _, *rounds = (asyncio.run(together(streams)) for _ in range(1 + ROUNDS))  # the first captures its steps
        each, overall = map(statistics.median, zip(*rounds, strict=True))
        print(f"{streams} at once: each decodes {each:.0f} tokens a second; {overall:.0f} in all, with their prompts")


def dispatches(path):
    log = subprocess.run([sys.executable, __file__, "logged_step", path], stderr=subprocess.PIPE, check=True).stderr
    programs = Counter(re.findall(r'Starting program "(\w+)', log.decode().partition(MARK)[2]))
    print("\n".join(f"{count:5}  {name}" for name, count in programs.most_common()))
    print(f"{programs.total():5}  in all")


def logged_step(path):
    """The provider logs each dispatch. The probes are left out, since they would take minutes on a software driver."""
    import onnxruntime

    with (
        patch("qwen_runtime.runners.gpu.runner.first_failure", lambda *_: ""),
        patch("qwen_runtime.runners.session._QUIET", 1),
    ):
        model = Model(path, device="webgpu", context=512, slots=1)
    onnxruntime.set_default_logger_severity(1)
    print(MARK, file=sys.stderr, flush=True)
    model.generate([1], max_new_tokens=1, **PLAIN)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    {each.__name__: each for each in (rates, dispatches, logged_step)}[sys.argv[1]](*sys.argv[2:])
