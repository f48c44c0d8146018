"""Claude Code, Codex CLI and Qwen Code, each against an ort-serve that has no flag but its port."""

import functools
import json
import re
import secrets
from pathlib import Path

import pytest
from clients import CLIENTS
from session import run_isolated
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from checkpoints import MARKERS, SPECIAL, edit_json, export, make_checkpoint
from qwen_runtime.cache.base import common_prefix
from templates import LIKE_QWEN3_5

QUESTIONS = ["What does note.txt say?", "Please read note.txt to me."]  # each begins a conversation of its own
VOCABULARY = 8192
SHAPE = {"vocab_size": VOCABULARY, "max_position_embeddings": 2**18, "num_attention_heads": 2, "num_key_value_heads": 1}


def make_model(folder, family):
    """Its tokenizer knows words, from our docs, so that an agent's prompt has about as many tokens as Qwen's gives."""
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(MARKERS), special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(page) for page in sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))], trainer)
    tokenizer.add_tokens(MARKERS)
    source = make_checkpoint(folder / "source", family, **SHAPE, eos_token_id=tokenizer.token_to_id("<|im_end|>"))
    tokenizer.save(str(source / "tokenizer.json"))
    edit_json(source / "tokenizer_config.json", chat_template=LIKE_QWEN3_5)
    return export(source, folder / "out.onnx", "--precision", "int8", "--no-verify")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp("model"), family))


@pytest.mark.parametrize("name", CLIENTS)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"], ids=["dense", "hybrid"])
def test_an_agent_calls_its_tool_reads_the_result_and_keeps_its_cache(model_of, family, name, tmp_path):
    password = secrets.randbelow(10**9)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text(f"The password is {password}\n")
    outcomes = list(map(CLIENTS[name].outcome, run_isolated(name, tmp_path, QUESTIONS, model_of(family))))

    assert [answer.strip() for answer, _ in outcomes] == [f"It is {password}."] * len(QUESTIONS)
    assert "unknown field" not in (tmp_path / "server.log").read_text()
    assert set(re.findall(r" POST \S+ (\d+) ", (tmp_path / "server.log").read_text())) == {"200"}

    requests = [json.loads(line) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    assert sum(cached for _, cached in outcomes) == sum(request["cached"] for request in requests)
    first, *later = requests
    for number, request in enumerate(later, 1):
        shared = max(common_prefix(request["tokens"], earlier["tokens"]) for earlier in requests[:number])
        print(f"{name}: {len(request['tokens'])} tokens, {shared} shared, {request['cached']} reused")
        assert request["cached"] >= 0.95 * shared
        assert shared > 0.7 * len(first["tokens"])  # or a header that changes has parted them


@pytest.mark.parametrize(("name", "words"), [("claude", "(limit 4095)"), ("codex", "Codex ran out of room")])
def test_an_agent_understands_that_the_context_is_full(model_of, name, words, tmp_path):
    [output] = run_isolated(name, tmp_path, QUESTIONS[:1], model_of("qwen3_5"), "--context", "4096")
    assert words in output
