"""What the exporter and the GPU runner agree on. docs/internals/gpu.md has the reasons."""

from dataclasses import dataclass

# Inputs of the step, beside input_ids, page_table and image_rows.
COS, SIN, ROPE_ROWS, KEPT_ROWS, IS_TEXT = "cos", "sin", "rope_rows", "kept_rows", "is_text"
SPAN_STARTS, PAST_LENGTHS = "span_starts", "past_lengths"
SEQUENCE_STARTS, READ_STATES, WRITTEN_STATES = "sequence_starts", "read_states", "written_states"
LONGEST_SPAN, REACH = "longest_span", "reach"  # only their lengths are read
HOST_NODES = ("host.longest_span", "host.reach", "host.join", "host.narrow")  # which do that
SHORTLIST = "shortlist"  # for each row: its best logits, their ids, and the sum of all of its logits
POOL, SOURCE, TARGET = "pool", "source", "target"  # of the graph that copies a page

PROBE_START, PROBE_ENDING = 264, 16  # tokens; the start fills a page of any provider, and begins another


def pool_names(layer: int, recurrent: bool) -> list[str]:
    return [f"{kind}.{layer}" for kind in (("conv", "recurrent") if recurrent else ("keys", "values"))]


def written(pool: str) -> str:
    """The output that is bound to the same memory."""
    return f"{pool}.written"


@dataclass(frozen=True)
class Settings:
    heads: int  # of queries
    frequencies: list[float]  # of RoPE, for each pair of channels
    amplitude: float
    axes: list[int]  # which of an image token's three positions each pair follows
    image_width: int  # of an image's rows; 0 if it takes none
    experts: bool
    experts_have_zeros: bool


@dataclass(frozen=True)
class Probe:
    """Two sequences with one start, and some of the CPU's outputs: for the end of the start, and for each ending."""

    start: list[int]
    endings: list[list[int]]
    columns: list[list[list[int]]]  # [3, PROBE_ENDING, a few]
    values: list[list[list[float]]]
    spread: float  # of a row's outputs, against which errors are measured
    limit: float  # of the median row's error
