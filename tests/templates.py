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


def model_with(monkeypatch, path, loading=None, **changes):
    """The export, as if its metadata had these changes."""
    metadata = dataclasses.replace(read_metadata(path), **changes)
    monkeypatch.setattr("qwen_runtime.loaded.read_metadata", lambda _: metadata)
    return Model(path, **loading or {})
