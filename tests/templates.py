"""Short templates, each with the habits of one family, and a model that is given one."""

import dataclasses

from checkpoints import TEMPLATE
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata


def _chatml(instructions, turn):
    return (
        "{% if tools %}<|im_start|>system\n" + instructions + "{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + turn + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TEMPLATES = {
    "no calls": TEMPLATE,
    "qwen": _chatml(
        "",
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "</tool_call>{% endfor %}",
    ),
    "xml": _chatml(
        "",
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
        "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
        "</function></tool_call>{% endfor %}",
    ),
    "llama": _chatml(
        'Answer with {"name": a name, "parameters": its arguments}.',
        "{% if 'tool_calls' not in m %}{{ m.content }}{% elif m.tool_calls | length != 1 %}"
        "{{ raise_exception('one call') }}{% else %}{{ m.tool_calls[0].function | tojson }}{% endif %}",
    ),
    "deepseek": _chatml(
        "",
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.type + c.function.name + c.function.arguments }}"
        "{% endfor %}{% else %}{{ m.content }}{% endif %}",
    ),
}

# Tools come before the system prompt, calls are XML, and thinking is opened for the model and shown only since the last
# question. A system message that is not the first is an error, and so is a conversation with no question.
LIKE_QWEN3_5 = """\
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- if last.question < 0 %}{{ raise_exception('there is no question') }}{% endif %}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{%- if tools or system %}{{ '<|im_start|>system\\n' }}
  {%- for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
  {%- if tools %}{{ 'Call one as <tool_call><function=f><parameter=k>v</parameter></function></tool_call>\\n\\n' }}
  {%- endif %}{{ system }}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'system' %}{% if not loop.first %}{{ raise_exception('a system message must be first') }}{% endif %}
  {%- elif m.role == 'user' %}{{ '<|im_start|>user\\n' + m.content | trim + '<|im_end|>\\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user\\n<tool_response>\\n' + m.content | trim + '\\n</tool_response><|im_end|>\\n' }}
  {%- else %}{{ '<|im_start|>assistant\\n' }}
    {%- if loop.index0 > last.question %}
      {{- '<think>\\n' + m.reasoning_content | default('') | trim + '\\n</think>\\n\\n' }}
    {%- endif %}{{ m.content | trim }}
    {%- for call in m.tool_calls %}{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
      {%- endfor %}{{ '</function>\\n</tool_call>' }}
    {%- endfor %}{{ '<|im_end|>\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""


def model_with(monkeypatch, path, loading=None, **changes):
    """The export, as if its metadata had these changes."""
    metadata = dataclasses.replace(read_metadata(path), **changes)
    monkeypatch.setattr("qwen_runtime.loaded.read_metadata", lambda _: metadata)
    return Model(path, **loading or {})
