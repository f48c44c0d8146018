"""python tests/hosts/measure_page.py EXPORT.onnx...: the example page's processor time, in seconds, for each export."""

import sys
from pathlib import Path

from pages import use_page

PROMPT = ("Tell a long story about a lighthouse keeper who counts the ships that pass her rock. " * 6)[:500]
TOKENS = 9


def measure(graph):
    reading, story = {"prompt": PROMPT, "length": 1}, {"prompt": "Tell a long story."}
    picking = {"pick": list(graph.parent.glob(f"{graph.name}*"))}
    _, *shown = use_page(picking, reading, reading, story | {"length": 1}, story | {"length": TOKENS})
    assert [len(state["ids"]) for state in shown] == [1, 1, 1, TOKENS], shown[-1]["status"]
    first, again, one, many = (state["processorSeconds"] for state in shown)
    return f"first prompt {first:.1f}, again {again:.1f}, each new token {(many - one) / (TOKENS - 1):.2f}"


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(f"{path}: {measure(Path(path))}", flush=True)
