"""Every field that the official SDKs can send has been placed: as honoured, as a hint, or as refused."""

import inspect
from typing import Literal, get_args, get_origin

import cohere
import pytest
from anthropic.types import MessageCountTokensParams, beta, message_create_params
from openai.types import EmbeddingCreateParams, chat, completion_create_params, responses
from pydantic import BaseModel, Field
from typing_extensions import get_type_hints, is_typeddict

from checkpoints import export
from qwen_runtime import Model
from qwen_runtime.server.completions.bodies import ChatBody, CompletionBody
from qwen_runtime.server.messages.body import CountBody, MessagesBody
from qwen_runtime.server.responses.body import ResponsesBody
from qwen_runtime.server.retrieval import EmbeddingsBody, RerankBody
from qwen_runtime.server.tools import BuiltInTool
from servers import KEY, in_process

REQUESTS = {
    "chat": (chat.completion_create_params.CompletionCreateParamsStreaming, ChatBody),
    "completions": (completion_create_params.CompletionCreateParamsStreaming, CompletionBody),
    "embeddings": (EmbeddingCreateParams, EmbeddingsBody),
    "responses": (responses.response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
    "messages": (message_create_params.MessageCreateParamsStreaming, MessagesBody),
    "beta messages": (beta.message_create_params.MessageCreateParamsStreaming, MessagesBody),
    "count": (MessageCountTokensParams, CountBody),
    "beta count": (beta.MessageCountTokensParams, CountBody),
}
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # the SDK sends these arguments outside the body

# A conversation's parts are read as plain JSON, so their fields are placed here, by type or role. One of any other
# kind is refused.
PARTS = {
    "system": "content name",
    "developer": "content name",
    "user": "content name",
    "assistant": "content name refusal tool_calls audio function_call",  # the last two are refused
    "tool": "content tool_call_id",
    "message": "content",
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "reasoning": "content summary",
    "function_call": "call_id namespace name arguments",
    "function_call_output": "call_id output",
    "custom_tool_call": "call_id namespace name input",
    "custom_tool_call_output": "call_id output",
    "additional_tools": "tools",
    "item_reference": "id",
    "thinking": "thinking",
    "redacted_thinking": "",
    "tool_use": "id name input",
    "tool_result": "tool_use_id content is_error",
    "tool_reference": "tool_name",
    "tool_addition": "tool",
    "tool_removal": "tool",
}
HINTS_IN_PARTS = (
    "annotations async cache_control caller citations data encrypted_content id logprobs name namespace phase "
    "prompt_cache_breakpoint signature status toolset_name"
)


def inside(annotation, is_wanted):
    """Through unions and lists."""
    if is_wanted(annotation):
        return [annotation]
    return [found for each in get_args(annotation) for found in inside(each, is_wanted)]


def is_model(annotation):
    return inspect.isclass(annotation) and get_origin(annotation) is None and issubclass(annotation, BaseModel)


def words_of(annotation):
    return {word for each in inside(annotation, lambda each: get_origin(each) is Literal) for word in get_args(each)}


def fields_of(ours):
    return {field.alias or name: field.annotation for name, field in ours.model_fields.items()}


def unplaced(theirs, ours, place=""):
    own = fields_of(ours)
    for name, annotation in get_type_hints(theirs).items():
        if name not in own:
            yield place + name
            continue
        models = [model for model in inside(own[name], is_model) if model is not BuiltInTool]
        for shape in inside(annotation, is_typeddict):
            kinds = words_of(get_type_hints(shape).get("type"))
            for model in models:  # a type that none of them takes is refused, or is a built-in tool
                if not kinds or kinds & words_of(fields_of(model).get("type")):
                    yield from unplaced(shape, model, f"{place}{name}.")
            if not models and name in ("messages", "input", "content", "system"):
                yield from unplaced_in_part(shape)


def unplaced_in_part(shape):
    fields = get_type_hints(shape)
    for kind in words_of(fields.get("type") or fields.get("role")) & PARTS.keys():
        yield from (f"{kind}.{name}" for name in fields.keys() - f"type role {PARTS[kind]} {HINTS_IN_PARTS}".split())
        for inner in inside(fields.get("content") or fields.get("output"), is_typeddict):
            yield from unplaced_in_part(inner)


@pytest.mark.parametrize("name", REQUESTS)
def test_openais_and_anthropics(name):
    assert set(unplaced(*REQUESTS[name])) - HEADERS == set()


def test_a_field_that_we_lack_would_be_found(monkeypatch):
    class Lacking(BaseModel):
        format: None

    monkeypatch.setitem(ResponsesBody.model_fields, "text", Field())
    ResponsesBody.model_fields["text"].annotation = Lacking
    monkeypatch.setitem(PARTS, "function_call", "call_id")
    assert set(unplaced(*REQUESTS["responses"])) == {"text.verbosity", "function_call.arguments"}


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_coheres(client):
    assert inspect.signature(client.rerank).parameters.keys() - fields_of(RerankBody) == {"self", "request_options"}
    [spans] = inside(fields_of(RerankBody)["relevant_spans"], is_model)
    assert cohere.RerankRelevantSpans.model_fields.keys() <= spans.model_fields.keys()


def test_coheres_clients_rerank(reranker_source, tmp_path):
    path, documents = export(reranker_source, tmp_path / "out.onnx"), ["one", "two words"]
    with in_process(path) as server:
        for client, more in [(cohere.Client, {"max_chunks_per_doc": 1}), (cohere.ClientV2, {"max_tokens_per_doc": 99})]:
            answer = client(KEY, base_url=server.url).rerank(model="m", query="which?", documents=documents, **more)
            scores = {result.index: result.relevance_score for result in answer.results}
            assert [scores[0], scores[1]] == pytest.approx(Model(path).rerank("which?", documents), abs=1e-5)
