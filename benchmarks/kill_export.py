"""Kill the exporter at random moments over an existing export. Each time, the old or the new one must be whole."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from qwen_runtime import Model


def start(checkpoint, out, precision):
    command = [Path(sys.executable).with_name("export-onnx"), checkpoint, out, "--precision", precision]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for(process, words):
    next(line for line in process.stderr if words in line)
    return time.perf_counter()


def fingerprint(out):
    return Model(out).logits([1, 2, 3]).tobytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    checkpoint, out, precisions = arguments.checkpoint, arguments.out, ["fp32", "int8"]

    known, spans = {}, {}
    for precision in precisions:
        process = start(checkpoint, out, precision)
        writing, verified, done = (wait_for(process, words) for words in ("writing", "verified on", "wrote"))
        process.wait()
        known[fingerprint(out)], spans[precision] = (
            precision,
            {"writing": done - writing, "verified on": done - verified},
        )

    outcomes = Counter()
    for kill in range(arguments.kills):
        old = known[fingerprint(out)]
        new = precisions[old == precisions[0]]
        # Publishing is brief, and the only risky part, so every other kill is aimed at it.
        phase = "verified on" if kill % 2 else "writing"
        process = start(checkpoint, out, new)
        wait_for(process, phase)
        time.sleep(random.uniform(0, 1.2 * spans[new][phase]))
        process.kill()
        process.wait()
        outcomes[{old: "old export whole", new: "new export whole"}[known[fingerprint(out)]]] += 1
    start(checkpoint, out, precisions[0]).communicate()
    print(
        dict(outcomes), "- after one more export, the folder holds", sorted(path.name for path in out.parent.iterdir())
    )


if __name__ == "__main__":
    main()
