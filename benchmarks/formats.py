"""Decoding speed of each of our formats and the peers' on one checkpoint, in interleaved rounds."""

import argparse
import json
import statistics
from pathlib import Path

from compare import Race, file_megabytes
from contenders import FORMATS, build_named

PAIRS = [("ours int5", "llama.cpp Q4_K_M"), ("ours int6", "llama.cpp Q6_K")]
PAIRS += [("ours auto-0.05", "ours int5"), ("ours auto-0.02", "ours int6")]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work", type=Path, help="a folder for its models; those already there are reused")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, natively built in its build/ folder")
    parser.add_argument("--real-weights", action="store_true", help="calibrate, and include auto")
    parser.add_argument("--only", nargs="+", choices=[*FORMATS, "ours fp32"], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    checkpoint, work, quick = arguments.checkpoint, arguments.work, not arguments.real_weights
    models = {
        name: build_named(checkpoint, work, name, arguments.llama_cpp, for_speed=True, quick=quick)
        for name in arguments.only or FORMATS
        if not (quick and "auto" in name)
    }
    race = Race(models, arguments.llama_cpp, None)
    race.decode(arguments.rounds)
    rates = race.samples["decode, tok/s"]
    medians = {name: statistics.median(rates[name]) for name in models}
    (work / "formats.json").write_text(json.dumps(medians, indent=2))
    for name, path in models.items():
        print(f"{name:<20}{medians[name]:7.1f} tok/s {file_megabytes(path):7.0f} MB")
    for ours, other in PAIRS:
        if {ours, other} <= models.keys():
            ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[other], strict=True))
            print(f"{ours} over {other}: {ratio:.2f}x")
