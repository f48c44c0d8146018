"""A text that is cut costs what is kept, and gives the ids that it would give whole."""

import random
from dataclasses import replace

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from checkpoints import SPECIAL, byte_tokenizer, data_file
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text.cutting import first_ids, last_ids
from qwen_runtime.text.prompts import PromptEncoder
from qwen_runtime.text.retrieval import RetrievalEncoder
from retrievers import OWN_PAIR_TEMPLATE

WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = ["a", "aa", "the", " ", "   ", "\n", "7", "北京", "e\u0301", ".", "🙂", "<|im_end|>"]
MIXED = "".join(random.Random(0).choices(PIECES, k=9000))
TEXTS = [MIXED, "a" * 20001, "7" * 9001, "北京" * 3000, "a\n" + " " * 70000 + "\nb", "a\n" + " " * 70000 + "b", "short"]


def trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, special_tokens=SPECIAL)
    tokenizer.train_from_iterator([MIXED, "a\n  \n" * 999], trainer)
    return tokenizer


@pytest.mark.parametrize("real", [False, True])
def test_the_ids_are_those_of_the_whole_text(real):
    tokenizer = Tokenizer.from_file(str(data_file("qwen-tokenizer/tokenizer.json"))) if real else trained_tokenizer()

    def tokenize(text):
        return tokenizer.encode(text).ids

    for text in TEXTS:
        whole = tokenize(text)
        for count in (2, 37, 512):
            for cut, part in ((first_ids, whole[: count + 1]), (last_ids, whole[-count - 1 :])):
                ids, is_whole = cut(tokenize, text, count)
                assert ids == (whole if is_whole else part)


@pytest.mark.parametrize(
    "form",
    [
        {"prompts": {"before": "<|im_start|>", "pair": "{query}: {document}", "after": "?", "instruction": ""}},
        {"input_format": "flat", "input_template": OWN_PAIR_TEMPLATE},
        {"input_format": "pair"},
        {"input_format": "pair", "truncation_side": "left"},
    ],
)
def test_little_more_is_tokenized_than_is_kept(monkeypatch, form):
    metadata = replace(Metadata(1, 1, 1, 320, 512, tokenizer=byte_tokenizer().to_str()), **form)
    encoder, sizes, tokenize = (
        RetrievalEncoder(metadata, PromptEncoder(metadata), 512, True),
        [],
        PromptEncoder.tokenize,
    )
    monkeypatch.setattr(PromptEncoder, "tokenize", lambda self, text: sizes.append(len(text)) or tokenize(self, text))
    texts = ["some words " * 100_000, "<|im_end|> " * 50_000]
    assert [len(ids) for ids in encoder.texts(texts, None, None) + encoder.pairs("why?", texts, None)] == [512] * 4
    assert sum(sizes) < 30_000
