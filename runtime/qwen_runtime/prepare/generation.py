"""Prompts and options to requests."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Transcript
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.images import show_images
from qwen_runtime.prepare.landmarks import landmarks
from qwen_runtime.prepare.privacy import keep_apart, shared_start
from qwen_runtime.text.calls import functions_of
from qwen_runtime.text.parser import THINK_END, ReplyParser
from qwen_runtime.text.prompts import Encoded, Prompt, PromptEncoder
from qwen_runtime.text.reply import Reply
from qwen_runtime.text.stream import TextStream


def make_request(model: LoadedModel, prompt: Prompt, given: Mapping[str, Any]) -> Request:
    return make_requests(model, prompt, given, 1)[0]


def make_requests(model: LoadedModel, prompt: Prompt, given: Mapping[str, Any], count: int) -> list[Request]:
    """With seeds that count up. Checks everything that can be checked before any work is done."""
    model.check_task(Task.GENERATE)
    options, style = Options.resolve(model.metadata.sampling, given), model.encoder.style
    adapter, encoded = model.adapter(options.adapter), model.encoder.prepare(prompt, options)
    if options.stop and model.encoder.tokenizer is None:
        raise InputError("stop strings need a tokenizer, and this export has none")
    if encoded.start == "thinking" and options.think is False:
        raise InputError("this model's chat template always thinks, so thinking cannot be turned off")
    for name in ("logit_bias", "stop_token_ids"):
        for token in getattr(options, name) or ():
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < model.sampled_ids:
                raise InputError(f"{name} has {token!r:.40}, which is no token id from 0 to {model.sampled_ids - 1}")

    # By its id, a special token can also be held back until min_tokens.
    stop_ids = {*(style.special & {style.control.get(text, -1) for text in options.stop}), *options.stop_token_ids}
    if not options.ignore_eos:
        stop_ids.update(model.metadata.stop_ids, style.turn_end_ids if encoded.chat else ())
    thinking = encoded.start in ("thinking", "reasoning")
    constrained = options.constrained or (options.offers_tools and not style.takes_tools)
    constraint = model.grammars.compile(options, thinking) if constrained else None
    thought_end = [] if options.thinking_budget is None else model.encoder.tokenize(f"\n{THINK_END}\n\n")
    seeds = [None if options.seed is None else options.seed + number for number in range(count)]
    marks, new_reply = landmarks(model, prompt, options, encoded.ids), partial(_reply, model.encoder, encoded, options)
    requests = [
        Request(
            encoded.ids,
            marks,
            replace(options, seed=seed),
            Transcript(new_reply, options.thinking_budget, thought_end),
            stop_ids,
            model.context,
            model.sampled_ids,
            constraint,
        )
        for seed in seeds
    ]
    for request in requests:
        request.adapter = adapter
        show_images(model, encoded, request)
    keep_apart(requests, options.cache_salt, options.user, shared_start(model, prompt, options, encoded.ids))
    return requests


def _reply(encoder: PromptEncoder, encoded: Encoded, options: Options) -> Reply:
    tokenizer, style = encoder.tokenizer, encoder.style
    before = encoded.ids if options.continue_final_message or not encoded.chat else []
    parser = ReplyParser(style.calls, functions_of(options.functions if options.offers_tools else []), encoded.start)
    hidden = {number: style.added[number].content for number in style.hidden(options.skip_special_tokens)}
    return Reply(tokenizer and TextStream(tokenizer, hidden, before), parser, options.stop, encoded.chat, hidden)
