"""What a finished generation returns."""

from dataclasses import dataclass

from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import deltas_in
from qwen_runtime.text.calls import ToolCall


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # the generated ids, with the stop id if one ended them
    prompt_tokens: int
    finish_reason: str  # "stop", "length" or "cancelled"
    prefill_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last
    cached_tokens: int  # prompt tokens that were in the cache already
    reasoning: str  # the text's think block
    content: str  # the text without its think block and tool calls
    tool_calls: list[ToolCall]
    logprobs: list[float] | None = None  # of each of token_ids, if they were asked for
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest ids at each, best first
    drafted_tokens: int = 0  # guesses that the model checked
    accepted_tokens: int = 0  # those that were right, each of which saved a step


def result_of(request: Request, count: int | None = None) -> Result:
    """Of all its pieces, or of the first `count`."""
    pieces, finish_reason = request.transcript.pieces[:count], str(request.finish_reason)
    if len(pieces) < len(request.transcript.pieces):  # another request's steps took it further than it was read
        finish_reason = "cancelled"
    deltas = deltas_in(*pieces)
    scored = request.options.logprobs is not None
    return Result(
        text="".join(piece.text for piece in pieces),
        token_ids=[piece.token for piece in pieces],
        prompt_tokens=request.prompt_tokens,
        finish_reason=finish_reason,
        prefill_seconds=max(0, request.first_token_at - request.started_at),
        decode_seconds=request.last_token_at - request.first_token_at,
        cached_tokens=request.cached_tokens,
        reasoning="".join(delta.reasoning for delta in deltas),
        content="".join(delta.content for delta in deltas),
        tool_calls=[delta.tool_call for delta in deltas if delta.tool_call],
        logprobs=[piece.logprob or 0.0 for piece in pieces] if scored else None,
        top_logprobs=[dict(piece.alternatives) for piece in pieces] if scored else None,
        drafted_tokens=request.drafted_tokens,
        accepted_tokens=request.accepted_tokens,
    )
