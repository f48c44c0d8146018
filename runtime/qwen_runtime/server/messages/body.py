"""The request body, as messages and engine options."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.effort import with_budget, with_effort
from qwen_runtime.server.fields import Count, GeneratingBody, Hint, Json, Refused, Strict, content_of, text_of
from qwen_runtime.server.messages.tools import OfferedTool, Toolbox
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.system_messages import for_template, with_one_system_prompt
from qwen_runtime.text.messages import joined
from qwen_runtime.text.style import Effort

# Claude Code's first line is for Anthropic's accounts. It differs between conversations, which would lose the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Its user_id also names the conversation, and one user's conversations may share a cache.
_SESSION = re.compile(r'"session_id": ?"[0-9a-f-]{36}"|_session_[0-9a-f-]{36}$')
# What it adds to a tool's result. As a user's turn, that would make a template rewrite the whole tool loop.
_NOTE = re.compile(r"<system-reminder>.*</system-reminder>\s*|Tool loaded\.", re.DOTALL)


class _Effort(Strict):
    effort: Effort | None = None


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = ""
    # Of a system message.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _Effort | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: Hint = None
    block_binding: Hint = None


class _Format(Strict):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _Output(_Effort):
    format: _Format | None = None
    task_budget: Hint = None


class _Metadata(Strict):
    user_id: str | None = None


class CountBody(GeneratingBody):
    has_history = True

    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[Json] | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # its older name
    stop_sequences: list[str] | None = None
    chat_template_kwargs: Json | None = None
    metadata: _Metadata | None = None
    billing_policy: Hint = None
    cache_control: Hint = None
    context_management: Hint = None
    diagnostics: Hint = None
    fallback_credit_token: Hint = None
    fallbacks: Hint = None
    inference_geo: Hint = None
    server_timeout_minutes: Hint = None
    service_tier: Hint = None
    speed: Hint = None
    compaction: Refused = None
    container: Refused = None
    mcp_servers: Refused = None
    resumption: Refused = None
    thread: Refused = None

    def identity(self) -> str | None:
        user_id = _SESSION.sub("", (self.metadata or _Metadata()).user_id or "")
        return "\0".join(dict.fromkeys(filter(None, [self.user, user_id]))) or None

    @property
    def _thinks(self) -> bool:
        """In this API, only if it is asked for."""
        return self.thinking is not None and self.thinking.type in ("enabled", "adaptive")

    @property
    def _effort(self) -> Effort | None:
        """The latest that was given."""
        given = [self.output_config, *(message.output_config for message in self.messages)]
        return next((each.effort for each in reversed(given) if each and each.effort), None)

    def prompt(self, model: LoadedModel) -> tuple[list[Json], Json]:
        """The conversation, and the options."""
        system = _BILLING_LINE.sub("", text_of(self.system, "system", ("text",), "\n\n"))
        turns, toolbox = [{"role": "system", "content": system}], Toolbox(self.tools or [])
        last_user = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            if message.role != "system" or (message.content and not is_cleared):
                turns += _turns(message, f"messages.{index}", toolbox, is_past=index != last_user)
        return for_template(with_one_system_prompt(turns), model), self._options(model, toolbox)

    def _options(self, model: LoadedModel, toolbox: Toolbox) -> Json:
        choice, output = self.tool_choice or _ToolChoice(type="auto"), self.output_config or _Output()
        if (choice.type == "tool") != (choice.name is not None):
            raise refusal("tool_choice", "name goes with the type tool")
        form, mode = output.format or self.output_format, "required" if choice.type == "any" else choice.type
        options = self.sampling() | {
            "stop": self.stop_sequences,
            "tools": toolbox.for_options(),
            "tool_choice": {"name": choice.name} if mode == "tool" else mode,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and form.json_schema,
            "continue_final_message": self.messages[-1].role == "assistant",
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        style = model.encoder.style
        if not self._thinks:
            return options | {"think": False if style.can_skip_thinking else None}
        return with_effort(options | {"think": style.thinks or None}, self._effort, model)


class MessagesBody(CountBody):
    max_tokens: Count

    def prompt(self, model: LoadedModel) -> tuple[list[Json], Json]:
        messages, options = super().prompt(model)
        options["max_new_tokens"] = min(self.max_tokens, model.context)
        if self.thinking and self._thinks:
            options["thinking_budget"] = self.thinking.budget_tokens
            options = with_budget(options, self._effort or "high", model, messages)
        return messages, options


def _turns(message: _Message, place: str, toolbox: Toolbox, is_past: bool) -> list[Json]:
    """The results of tools are turns of their own, before the user's words."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Json] = []
    turn: Json = {"role": message.role}
    words = []
    for block in message.content:
        kind = block.get("type")
        if kind == "tool_result":
            if isinstance(content := block.get("content"), list):
                content = [inner for part in content for inner in _opened(toolbox.as_text(part, place))]
            text = content_of(content, place, may_leave_out=True, separator="\n")
            text = joined("Error: ", text, separator="") if block.get("is_error") else text
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
        elif kind == "tool_use":
            call = {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text_of(block.get("thinking"), place, ())
        elif kind == "text" and results and _NOTE.fullmatch(str(block.get("text"))):
            results[-1]["content"] = joined(results[-1]["content"], f"\n\n{block['text']}", separator="")
        elif kind != "redacted_thinking":
            words += _opened(toolbox.as_text(block, place))
    if message.role == "system":
        turn["content"] = text_of(words, place, ("text",), "\n")
    else:
        turn["content"] = content_of(words, place, may_leave_out=is_past or bool(results), separator="\n")
    return results if results and not words else [*results, turn]


def _opened(block: Any) -> list[Any]:
    """A document or a search result that holds text gives its headings and that text. Any other block stays."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": inner} | {"type": "content", "content": inner}}:
            headings = [block.get("title"), block.get("context")]
        case {"type": "search_result", "content": inner}:
            headings = [block.get("title"), block.get("source")]
        case _:
            return [block]
    return [*filter(None, headings), *(inner if isinstance(inner, list) else [inner])]
