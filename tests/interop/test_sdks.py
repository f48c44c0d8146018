"""Each client library on real weights, with only its base URL and model name set."""

import asyncio
import json
from typing import Literal

import anthropic
import langchain_openai
import lm_eval
import openai
import pydantic_ai
import pytest
from lm_eval.tasks import TaskManager
from pydantic import BaseModel

import agents
from servers import KEY, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, WEATHER, FORM = "What is the capital of France?", "What is the weather in Paris?", "Describe Paris as JSON."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city."}


class City(BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is snowing in {city}."


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def server(real_export):
    with serve(real_export(SMOL, "fp32")[1]) as running:
        yield running


@pytest.fixture(autouse=True)
def base_url(server, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": KEY,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    agents.set_tracing_disabled(True)  # it would send traces to OpenAI


def test_openai_chat():
    chat = openai.OpenAI().chat.completions
    with chat.stream(model="m", messages=user(QUESTION)) as stream:
        assert "Paris" in "".join(event.delta for event in stream if event.type == "content.delta")
    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    turn = chat.create(model="m", messages=user(WEATHER), tools=tools).choices[0].message
    [call] = turn.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    assert (
        "snow"
        in chat.create(model="m", messages=[*user(WEATHER), turn, result], tools=tools).choices[0].message.content
    )
    assert chat.parse(model="m", messages=user(FORM), response_format=City).choices[0].message.parsed.name == "Paris"


def test_openai_responses():
    responses = openai.OpenAI().responses
    with responses.stream(model="m", input=QUESTION) as stream:
        assert "Paris" in "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    tools = [{"type": "function", **TOOL, "parameters": CITY}]
    first = responses.create(model="m", input=WEATHER, tools=tools)
    [call] = first.output
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_weather(**json.loads(call.arguments)),
    }
    assert "snow" in responses.create(model="m", input=[result], previous_response_id=first.id, tools=tools).output_text
    assert responses.parse(model="m", input=FORM, text_format=City).output_parsed.name == "Paris"


def test_the_agents_sdk():
    async def main():
        run = agents.Runner.run_streamed(agents.Agent("a", model="m"), QUESTION)
        events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
        assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")
        forecaster = agents.Agent("a", model="m", tools=[agents.function_tool(get_weather)])
        assert "snow" in (await agents.Runner.run(forecaster, WEATHER)).final_output
        assert (
            await agents.Runner.run(agents.Agent("a", model="m", output_type=City), FORM)
        ).final_output.name == "Paris"

    asyncio.run(main())


def test_pydantic_ai():
    async def main():
        async with pydantic_ai.Agent("openai:m").run_stream(QUESTION) as run:
            assert "Paris" in "".join([text async for text in run.stream_text(delta=True)])
        assert "snow" in (await pydantic_ai.Agent("openai:m", tools=[get_weather]).run(WEATHER)).output
        assert (await pydantic_ai.Agent("openai:m", output_type=City).run(FORM)).output.name == "Paris"

    asyncio.run(main())


@pytest.mark.parametrize("settings", [{}, {"use_responses_api": True}])
def test_langchain(settings):
    model = langchain_openai.ChatOpenAI(model="m", **settings)
    assert "Paris" in "".join(chunk.text for chunk in model.stream(QUESTION))
    turn = (forecaster := model.bind_tools([get_weather])).invoke(WEATHER)
    [call] = turn.tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": get_weather(**call["args"])}
    assert "snow" in forecaster.invoke([*user(WEATHER), turn, result]).text
    assert model.with_structured_output(City).invoke(FORM).name == "Paris"


def test_anthropic():
    messages, ask = anthropic.Anthropic().messages, {"model": "m", "max_tokens": 4096}
    with messages.stream(**ask, messages=user(QUESTION)) as stream:
        assert "Paris" in "".join(stream.text_stream)
    tools = [TOOL | {"input_schema": CITY}]
    first = messages.create(**ask, messages=user(WEATHER), tools=tools)
    [call] = first.content
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}])
    turns = [*user(WEATHER), {"role": "assistant", "content": first.content}, *result]
    assert "snow" in messages.create(**ask, messages=turns, tools=tools).content[0].text
    assert messages.parse(**ask, messages=user(FORM), output_format=City).parsed_output.name == "Paris"


def test_lm_eval_gets_the_scores_of_its_own_backend(server, real_export, tmp_path):
    questions = [
        {"question": "The capital of France is", "choices": ["Rome", "Paris", "a big city in Spain"], "answer": 1},
        {"question": "Two plus two is", "choices": ["four.", "five.", "北京"], "answer": 0},
        {"question": "Fish live in", "choices": ["trees", "the water", "1,000 nests"], "answer": 1},
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def answers(backend, **arguments):
        manager = TaskManager(include_defaults=False)
        report = lm_eval.simple_evaluate(backend, arguments, [dict(task)], task_manager=manager, device="cpu")
        return [pair for sample in report["samples"]["own"] for pair in sample["filtered_resps"]]

    ours = answers("local-completions", model="m", base_url=f"{server.url}/v1/completions", auth_token=KEY)
    theirs = answers("hf", pretrained=str(real_export(SMOL, "fp32")[0]), dtype="float32")
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
