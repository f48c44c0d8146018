"""One request for choices."""

import time
from collections.abc import Iterator

from qwen_runtime.engine.readings import Scoring
from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.generation import make_requests
from qwen_runtime.prepare.privacy import keep_apart
from qwen_runtime.server.call import Call, event, new_id
from qwen_runtime.server.completions.bodies import ChatBody, ChoicesBody, CompletionBody
from qwen_runtime.server.completions.choices import ChatChoice, Choice, EchoChoice
from qwen_runtime.server.completions.middle import middle_endings, middle_prompt
from qwen_runtime.server.effort import with_budget, with_effort
from qwen_runtime.server.fields import Json
from qwen_runtime.server.system_messages import for_template
from qwen_runtime.text.prompts import Prompt

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


class ChoicesCall(Call):
    def __init__(self, body: ChoicesBody) -> None:
        self._body, self._kind = body, ChatChoice if isinstance(body, ChatBody) else Choice
        self._prompts, self._per_prompt = body.prompts(), body.n or 1
        self.streamed, self.places = bool(body.stream), len(self._prompts) * self._per_prompt
        self.readings: list[Scoring] = []
        self.requests: list[Request] = []
        self._choices: list[Choice] = []
        self._ended: set[int] = set()
        self._prompt_tokens = 0
        self._extra: Json = {"usage": None} if body.stream_options and body.stream_options.include_usage else {}

    def prepare(self, model: LoadedModel, name: str) -> None:
        model.check_task(Task.GENERATE)
        body, options, kind = self._body, self._body.options(), self._kind
        self._envelope = {
            "id": new_id(f"{kind.id_prefix}-"),
            "object": kind.chunk_kind if self.streamed else kind.whole_kind,
            "created": int(time.time()),
            "model": name,
        }
        asked = options["max_new_tokens"]
        options["max_new_tokens"] = asked or (model.context if kind is ChatChoice else _COMPLETION_TOKENS)
        if isinstance(body, ChatBody):
            effort, messages = body.reasoning_effort, for_template(body.conversation(), model)
            options = with_budget(with_effort(options, effort, model), effort, model, messages)
            self._prompts = [messages]
        elif isinstance(body, CompletionBody) and body.suffix:
            self._prompts = [middle_prompt(model, prompt, body.suffix) for prompt in self._prompts]
            options["stop_token_ids"] = (body.stop_token_ids or []) + ([] if body.ignore_eos else middle_endings(model))
        for prompt in self._prompts:
            self._add(model, prompt, options, asked)

    def whole(self) -> Json:
        return self._envelope | {"choices": [choice.whole() for choice in self._choices], "usage": self._usage()}

    def opening(self) -> Iterator[str]:
        for choice in self._choices:
            if first := choice.opening() if self.requests else choice.chunk([], last=True):
                yield self._event(first)

    def events(self, index: int, pieces: list[Piece], last: bool) -> Iterator[str]:
        self._ended |= {index} if last else set()
        yield self._event(self._choices[index].chunk(pieces, last))

    def heartbeat(self) -> Iterator[str]:
        for index in sorted(set(range(len(self.requests))) - self._ended)[:1]:
            yield from self.events(index, [], last=False)

    def closing(self) -> Iterator[str]:
        if self._extra:
            yield event(self._envelope | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _add(self, model: LoadedModel, prompt: Prompt, options: Json, asked: int | None) -> None:
        requests: list[Request | None] = [None] * self._per_prompt
        if asked == 0:  # then the prompt may fill the context
            ids = model.encoder.with_context(model.context + 1).encode(prompt, Options.resolve({}, options))
        else:
            self.requests += (made := make_requests(model, prompt, options, self._per_prompt))
            requests, ids = [*made], made[0].tokens
        self._prompt_tokens += len(ids)

        numbered, scored = enumerate(requests, len(self._choices)), options["logprobs"] is not None
        if not (isinstance(self._body, CompletionBody) and self._body.echo):
            self._choices += [self._kind(model, index, request, scored) for index, request in numbered]
            return
        scoring = Scoring(list(ids), 1, model.sampled_ids, options["logprobs"]) if scored else None
        if scoring:
            scoring.adapter = model.adapter(None)
            keep_apart([scoring], self._body.cache_salt, self._body.identity())
            self.readings.append(scoring)
        text = prompt if isinstance(prompt, str) else model.encoder.detokenize(ids)
        self._choices += [EchoChoice(model, index, request, text, scoring) for index, request in numbered]

    def _event(self, choice: Json) -> str:
        return event(self._envelope | {"choices": [choice]} | self._extra)

    def _usage(self) -> Json:
        generated = sum(len(request.generated) for request in self.requests)
        cached = sum(work.cached_tokens for work in self.readings or self.requests[:: self._per_prompt])
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.transcript.thinking_tokens for each in self.requests)
            },
        }
