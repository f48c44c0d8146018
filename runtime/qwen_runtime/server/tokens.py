"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes, which evaluation harnesses look for."""

from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.reading import tokenize
from qwen_runtime.server.call import Call
from qwen_runtime.server.fields import Body, Json, Whole, check_prompt_ending
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.system_messages import for_template


class TokenizeBody(Body):
    has_history = True

    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class DetokenizeBody(Body):
    tokens: list[Whole]


class TokensCall(Call):
    task = None

    def __init__(self, body: TokenizeBody | DetokenizeBody) -> None:
        self._body = body

    def prepare(self, model: LoadedModel, name: str) -> None:
        if isinstance(self._body, DetokenizeBody):
            self._answer: Json = {"prompt": model.encoder.detokenize(self._body.tokens)}
        else:
            ids = _tokenize(model, self._body)
            self._answer = {"tokens": ids, "count": len(ids), "max_model_len": model.context}

    def whole(self) -> Json:
        return self._answer


def tokenizer_info(model: LoadedModel) -> Json:
    return dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | {
        **model.metadata.special_tokens,
        "chat_template": model.metadata.chat_template or None,
    }


def _tokenize(model: LoadedModel, body: TokenizeBody) -> list[int]:
    if body.messages is not None and body.prompt is None:
        check_prompt_ending(body.add_generation_prompt, body.continue_final_message)
        options = body.model_dump(include={"tools", "chat_template_kwargs", "continue_final_message"})
        return tokenize(model, for_template(body.messages, model), options)
    if body.prompt is None or body.messages is not None:
        raise refusal("prompt", "give either prompt or messages")
    if body.add_special_tokens is False or not body.prompt:
        return model.encoder.with_context(None).tokenize(body.prompt)
    return tokenize(model, body.prompt, {"raw": model.metadata.task != Task.EMBED})
