"""Put figures.py's report into the manual, between its marks, and draw the chart."""

import math
import re

PAGES = ("README.md", "docs/reference/performance.md")
CHART = "docs/reference/loss-and-speed.png"
PRECISIONS = ("int8", "int6", "int5", "int4")
COLOURS = {"ours": "#1565c0", "genai": "#e65100", "llama.cpp": "#2e7d32"}
PRINTED = ("many_cores", "library", "drafts", "adapters", "disk_cache", "images")
_MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write(report, root):
    blocks = {block.__name__: block(report) for block in BLOCKS}
    blocks |= {name: f"```text\n{report[name].strip()}\n```" for name in PRINTED}
    for page in (root / name for name in PAGES):
        page.write_text(_MARKED.sub(lambda mark: f"{mark[1]}\n{blocks[mark[2]]}\n\n{mark[3]}", page.read_text()))
    draw(report, root / CHART)


def table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def amount(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def size(report, name):
    compact = f", or {amount(report['compact'][name])} with `--compact`" if name in report["compact"] else ""
    return amount(report["formats"][name]["megabytes"]) + compact


def machine(report):
    found = report["machine"]
    return (
        f"All figures are from two cores of an {found['processor']} with {found['vectors']}, on Linux, with\n"
        f"onnxruntime {found['onnxruntime']} and onnxruntime-genai {found['onnxruntime-genai']}."
    )


def precisions(report):
    losses = {"fp32": "0"} | {name: f"{report['quality'][f'ours {name}']['kl']:.3f}" for name in PRECISIONS}
    rows = [
        [f"`{name}`".replace("`fp32`", "None"), size(report, own), amount(report["formats"][own]["decode"]), loss]
        for name, loss in losses.items()
        for own in [f"ours {name}"]
    ]
    return table(["`--precision`", "Size, MB", "Decoding, tokens a second", "Loss, as KL divergence"], rows)


def headline(report):
    def span(section, figure, *peers):
        ratios = [shape[figure][f"ours/{peer}"] for shape in report[section].values() for peer in peers]
        return "-".join(dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios))))

    decode, prefill, q4 = "decode, tok/s", "prefill of 512, tok/s", "llama.cpp Q4_0"
    return (
        f"At `int4`, we decode {span('speed', decode, 'genai')} times as fast as onnxruntime-genai and "
        f"{span('speed', decode, q4)} times as fast as llama.cpp's Q4_0, and read a prompt\n"
        f"{span('speed', prefill, 'genai', q4)} times as fast as they do. With no flag, we decode "
        f"{span('plain', decode, 'llama.cpp F16')} times as fast as llama.cpp's F16."
    )


def race(shapes, peers):
    rows = [
        [shape.capitalize().replace("b", "B"), name.capitalize().replace(", mb", ", MB"), amount(own["ours"])]
        + [f"{own[key]:.2f}" if (key := f"ours/{peer}") in own else "" for peer in peers]
        for shape, figures in shapes.items()
        for name, own in sorted(figures.items())
    ]
    return table(["Shape", "Figure", "Ours", *(f"Over {peer}" for peer in peers)], rows)


def speed(report):
    return race(report["speed"], ["genai", "llama.cpp Q4_0"])


def plain(report):
    return race(report["plain"], ["stock", "llama.cpp F16", "llama.cpp BF16"])


def quality(report):
    rows = [
        [
            name.replace("ours", "Ours"),
            f"{own['kl']:.4f}",
            f"{own['top_token_agreement']:.1%}",
            amount(report["formats"][name]["decode"]),
            size(report, name),
        ]
        for name in report["formats"]
        if (own := report["quality"].get(name))
    ]
    return table(["Format", "KL", "Same top token", "Decode, tok/s", "Size, MB"], rows)


def like_for_like(report):
    losses, formats = report["quality"], report["formats"]

    def against(ours, maker):
        theirs = min(
            (name for name in formats if name.startswith(maker)),
            key=lambda name: abs(math.log(losses[name]["kl"] / losses[ours]["kl"])),
        )
        return [
            theirs.split()[1],
            f"{losses[ours]['kl'] / losses[theirs]['kl']:.2f}",
            f"{formats[ours]['decode'] / formats[theirs]['decode']:.2f}",
        ]

    rows = [[name, *against(f"ours {name}", "llama.cpp"), *against(f"ours {name}", "genai")] for name in PRECISIONS]
    ratios = ["Our loss over its", "Our speed over its"]
    return table(["Ours", "llama.cpp's nearest", *ratios, "genai's nearest", *ratios], rows)


def exporting(report):
    rows = [[name, amount(own["seconds"]), amount(own["megabytes"])] for name, own in report["exporting"].items()]
    return table(["SmolLM2-135M", "Seconds", "Peak memory, MB"], rows)


BLOCKS = (machine, precisions, headline, speed, plain, quality, like_for_like, exporting)


def draw(report, out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for maker, colour in COLOURS.items():
        points = sorted(
            (report["quality"][name]["kl"], own["decode"], name.split()[1])
            for name, own in report["formats"].items()
            if name.startswith(maker) and name in report["quality"]
        )
        losses, rates, _ = zip(*points, strict=True)
        label = {"ours": "qwen-onnx", "genai": "onnxruntime-genai"}.get(maker, maker)
        axes.plot(losses, rates, "o-", color=colour, label=label)
        for *point, name in points:
            offset = (0, -14 if maker == "genai" else 7)
            axes.annotate(name, point, offset, textcoords="offset points", ha="center", color=colour, size=9)
    axes.set(xscale="log", ylim=(0, 1.15 * max(own["decode"] for own in report["formats"].values())))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Loss: KL divergence on SmolLM2-135M", ylabel="Tokens a second, on the Qwen3-0.6B shape")
    axes.grid(alpha=0.3)
    axes.legend(title="Up and to the left is better", loc="upper left")
    figure.savefig(out, dpi=110)
