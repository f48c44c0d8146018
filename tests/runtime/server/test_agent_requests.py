"""Short requests in the shapes that coding agents send. tests/agents runs the agents themselves."""

import json
from dataclasses import replace

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from checkpoints import TEMPLATE, byte_tokenizer
from qwen_runtime.cache.base import common_prefix
from qwen_runtime.engine.engine import Engine
from qwen_runtime.format.modelfile import read_metadata
from servers import in_process, scripted
from templates import LIKE_QWEN3_5

EVENTS = TypeAdapter(ResponseStreamEvent)
RULES = "Read before you write. " * 100
PATH = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def call_of(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"Hm.\n</think>\n\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def claude(question, *more):
    return {
        "system": [text(f"x-anthropic-billing-header: cc_version={len(question)};"), text(RULES)],
        "messages": [
            {"role": "user", "content": [text(question)]},
            {"role": "system", "content": [text("In /src")], "output_config": {"effort": "medium"}},
            *more,
        ],
        "tools": [{"name": "Search", "input_schema": {}}, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def codex(question, *more):
    files = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read", "parameters": PATH}]}
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
    return {
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [patch]},
            {"role": "developer", "content": [text(RULES, "input_text")]},
            {"role": "user", "content": [text(question, "input_text")]},
            {"role": "developer", "content": "In /src"},
            *more,
        ],
        "tools": [files, {"type": "web_search", "external_web_access": False}],
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn_id": question},
        "truncation": "auto",
    }


def qwen_code(question, *more):
    return {
        "messages": [
            {"role": "system", "content": RULES},
            {"role": "user", "content": [text("Today is Monday. " * 30), text(question)]},
            {"role": "developer", "content": "In /src"},
            *more,
        ],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": PATH}}],
        "max_tokens": 32000,
    }


@pytest.fixture(autouse=True)
def like_qwen3_5(monkeypatch):
    def changed(path):
        return replace(read_metadata(path), chat_template=LIKE_QWEN3_5, max_positions=8192)

    monkeypatch.setattr("qwen_runtime.loaded.read_metadata", changed)


@pytest.fixture
def prompts(monkeypatch):
    """Of each request that ran."""
    seen, submit = [], Engine.submit

    def record(engine, work):
        seen.append(byte_tokenizer().decode(work.tokens, skip_special_tokens=False))
        submit(engine, work)

    monkeypatch.setattr(Engine, "submit", record)
    return seen


def post(server, route, body):
    answer = server.http.post(f"/v1/{route}", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_claude_code_loads_a_tool_and_calls_it(tiny, monkeypatch, prompts, caplog):
    step = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "Search", "input": {}}]},
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "1",
                    "content": [{"type": "tool_reference", "tool_name": "Read"}],
                },
                text("Tool loaded."),
            ],
        },
        {"role": "system", "content": "Be quick."},
    ]
    second = claude("Why?", *step)
    second["tools"].insert(0, {"name": "Read", "input_schema": PATH, "defer_loading": True})
    with scripted(monkeypatch, tiny, call_of("Read", path=7, lines=7)) as server:
        post(server, "messages", claude("Why?"))
        assert post(server, "messages", second)["content"][1]["input"] == {"path": "7", "lines": 7}
        assert "not found" in server.http.post("/v1/messages", json=claude("Why?", *step)).text
    assert prompts[1].startswith(prompts[0])
    assert "Why?\n\nIn /src<|im_end|>" in prompts[0]
    assert f"{json.dumps(PATH)}}}\n\nTool loaded.\n\nBe quick.\n</tool_response>" in prompts[1]
    assert ("billing" in prompts[0], "web_search" in prompts[0]) == (False, False)
    assert caplog.messages.count("leaving out the built-in tool 'web_search_20250305'") == 1


def test_system_messages_change_the_tools_and_can_be_cleared(tiny, monkeypatch, prompts):
    added = {"type": "tool_definition", "definition": {"name": "Read", "input_schema": PATH}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Search"}},
    ]
    more = [
        {"role": "system", "content": "For now.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "So."},
        {"role": "system", "content": changes},
        {"role": "user", "content": "And?"},
    ]
    with scripted(monkeypatch, tiny, call_of("Read", path=7)) as server:
        post(server, "messages", claude("Why?", more[0]))
        assert post(server, "messages", claude("Why?", *more))["content"][1]["input"] == {"path": "7"}
    assert ["For now." in prompt for prompt in prompts] == [True, False]
    assert 'So.<|im_end|>\n<|im_start|>user\nThis tool can now be called: {"name": "Read"' in prompts[1]
    assert "Search can no longer be called.\n\nAnd?" in prompts[1]


@pytest.mark.parametrize(
    ("reply", "item"),
    [
        (call_of("files.read", path=7), {"namespace": "files", "name": "read", "arguments": '{"path": "7"}'}),
        (call_of("patch", input="+ a"), {"type": "custom_tool_call", "name": "patch", "input": "+ a"}),
    ],
    ids=["namespace", "custom"],
)
def test_codex_gets_calls_as_it_offered_the_tools(tiny, monkeypatch, prompts, reply, item):
    with scripted(monkeypatch, tiny, reply) as server:
        lines = server.http.post("/v1/responses", json=codex("Why?") | {"stream": True}).text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        thought, call = events[-1]["response"]["output"]
        result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "done"}
        post(server, "responses", codex("Why?", thought, call, result))
    assert item.items() <= call.items()
    assert prompts[1].startswith(prompts[0] + reply)
    for event in events[-4:]:
        assert EVENTS.validate_python(event).type == event["type"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_new_conversation_reuses_the_agents_prompt_and_says_so(export_of, prompts, family):
    shapes = [
        ("messages", claude, "max_tokens", lambda usage: usage["cache_read_input_tokens"]),
        ("responses", codex, "max_output_tokens", lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        ("chat/completions", qwen_code, "max_tokens", lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
    ]
    with in_process(export_of(family, "--precision", "int8")) as server:
        for route, shape, limit, cached in shapes:
            post(server, route, shape("Why? " * (99 if shape is claude else 1)) | {limit: 1})
            usage = post(server, route, shape("How so?") | {limit: 1})["usage"]
            shared = common_prefix(*(byte_tokenizer().encode(prompt).ids for prompt in prompts[-2:]))
            assert len(RULES) < shared
            assert 0.95 * shared <= cached(usage) <= shared, route


def test_a_template_that_shows_a_later_system_message_gets_it(tiny, tmp_path, prompts):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    with in_process(tiny, chat_template=tmp_path / "own.jinja") as server:
        post(server, "chat/completions", qwen_code("Why?") | {"max_tokens": 1})
    assert "Why?<|im_end|>\n<|im_start|>system\nIn /src" in prompts[0]
