"""Tools on a model whose template has none."""

import pytest

from checkpoints import TEMPLATE
from qwen_runtime import Model
from schemas import TOOLS, fits_schema
from templates import model_with

WITHOUT_TOOLS = TEMPLATE.partition("{% endif %}")[2]


@pytest.mark.parametrize(
    "mention", ["You sell garden tools.", "{# no tools #}", "{% set tools = 1 %}", "{{ messages.tools }}"]
)
def test_a_template_that_only_says_the_word_has_none(tiny, monkeypatch, mention):
    model = model_with(monkeypatch, tiny, chat_template=mention + WITHOUT_TOOLS)
    assert '"name": "hotel"' in model._loaded.encoder.detokenize(model.tokenize("hi", tools=TOOLS))


def test_they_are_described_and_the_call_is_constrained(tiny, monkeypatch):
    model = model_with(monkeypatch, tiny, chat_template=WITHOUT_TOOLS)
    brace = model.tokenize("{", raw=True)[0]
    for options in ({"tool_choice": "required"}, {"logit_bias": {brace: 100}}):
        [call] = model.generate("Rain?", tools=TOOLS, **options).tool_calls
        assert fits_schema(call.arguments)
    assert not model.generate("Rain?", tools=TOOLS, logit_bias={brace: -100}, max_new_tokens=5).tool_calls

    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wet<|im_end|>"}]
    ids = model.tokenize([{"role": "user", "content": "Rain?"}, *turns], tools=TOOLS, system="Be brief.")
    system, _, past_call, result, _ = model._loaded.encoder.detokenize(ids).split("<|im_start|>")[1:]
    assert system.startswith("system\nBe brief.\n\n")
    assert '"name": "hotel"' in system
    assert past_call.startswith(f'assistant\n{{"name": "{call.name}", "parameters": {{"city"')
    assert result.startswith("user\nThe function returned: wet")
    assert ids.count(model.tokenize("<|im_end|>", raw=True)[0]) == 4


def test_our_example_lends_a_trained_model_no_value_and_it_still_calls(real_export):
    model = Model(real_export("HuggingFaceTB/SmolLM2-135M-Instruct", "fp32")[1])
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": parameters}
    for question, city in [("What is the weather like?", "Unspecified"), ("What is the weather in Oslo?", "Oslo")]:
        assert model.generate(question, tools=[tool], max_new_tokens=32).tool_calls[0].arguments == {"city": city}
