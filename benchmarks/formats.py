"""Decoding speed of each of our formats and the peers' on one checkpoint, in interleaved rounds."""

import argparse
import json
import statistics
from pathlib import Path

from compare import Race
from contenders import FORMATS, build_named, file_megabytes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work", type=Path, help="a folder for its models; those already there are reused")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, natively built in its build/ folder")
    parser.add_argument("--real-weights", action="store_true", help="calibrate")
    parser.add_argument("--only", nargs="+", choices=[*FORMATS, "ours fp32"], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    checkpoint, work, quick = arguments.checkpoint, arguments.work, not arguments.real_weights
    models = {
        name: build_named(checkpoint, work, name, arguments.llama_cpp, for_speed=True, quick=quick)
        for name in arguments.only or FORMATS
    }
    race = Race(models, arguments.llama_cpp, None)
    race.decode(arguments.rounds)
    rates = race.samples["decode, tok/s"]
    report = {
        name: {"decode": statistics.median(rates[name]), "megabytes": file_megabytes(path)}
        for name, path in models.items()
    }
    (work / "formats.json").write_text(json.dumps(report, indent=2))
    for name, own in report.items():
        print(f"{name:<20}{own['decode']:7.1f} tok/s {own['megabytes']:7.0f} MB")
