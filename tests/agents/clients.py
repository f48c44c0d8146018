"""How each coding agent is connected, kept quiet and run for one turn. Only session.py may start them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MODULES = Path(__file__).parent / "node_modules"
PORT = 8000
URL = f"http://127.0.0.1:{PORT}"
KEY = "made-up"


class Client(NamedTuple):
    command: list[str]  # the question goes last
    variables: dict[str, str]
    files: dict[str, str]  # in its home
    calls: dict[str, dict[str, str]]  # of its own tools, in order; the last reads the file at PATH
    outcome: Callable[[str], tuple[str, int]]  # from its output: the answer, and the cached tokens that it was told of


def _claude_outcome(output):
    result = json.loads(output)
    return result["result"], result["usage"]["cache_read_input_tokens"]


def _codex_outcome(output):
    *_, answer, end = map(json.loads, output.splitlines())
    return answer["item"]["text"], end["usage"]["cached_input_tokens"]


def _qwen_outcome(output):
    result = json.loads(output)[-1]
    return result["result"], result["usage"]["cache_read_input_tokens"]


_CODEX_CONFIG = f"""\
model_provider = "local"
model_providers.local = {{ name = "ort-serve", base_url = "{URL}/v1" }}

check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
"""
_QWEN_SETTINGS = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
}
_CLAUDE_SWITCHES = [
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
]

CLIENTS = {
    "claude": Client(
        ["node", f"{MODULES}/@anthropic-ai/claude-code/cli-wrapper.cjs", "--output-format", "json", "--print"],
        {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": KEY} | dict.fromkeys(_CLAUDE_SWITCHES, "1"),
        {},
        {"ToolSearch": {"query": "select:NotebookEdit"}, "Read": {"file_path": "PATH"}},
        _claude_outcome,
    ),
    "codex": Client(
        ["node", f"{MODULES}/@openai/codex/bin/codex.js", "exec", "--json", "--skip-git-repo-check"],
        {},
        {".codex/config.toml": f'model = "out"\n{_CODEX_CONFIG}'},
        {"goals.get_goal": {}, "exec_command": {"cmd": "cat PATH"}},
        _codex_outcome,
    ),
    "qwen": Client(
        ["node", f"{MODULES}/@qwen-code/qwen-code/cli-entry.js", "--output-format", "json", "--prompt"],
        {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": KEY, "OPENAI_MODEL": "out"},
        {".qwen/settings.json": json.dumps(_QWEN_SETTINGS)},
        {"read_file": {"file_path": "PATH"}},
        _qwen_outcome,
    ),
}
# Under its own model's name, it offers other tools, in another way.
CLIENTS["codex-as-gpt"] = CLIENTS["codex"]._replace(
    files={".codex/config.toml": _CODEX_CONFIG},
    calls={"functions.exec": {"input": "text(await tools.exec_command({cmd: 'cat PATH'}))"}},
)
