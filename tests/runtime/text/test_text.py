"""A stream equals one-shot decoding, and no part of a stop string leaks."""

from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from checkpoints import byte_tokenizer, data_file
from qwen_runtime.text.stream import StopFilter, TextStream


def merged_bytes():
    """Byte-level, with tokens that end and begin inside a character."""
    base = byte_tokenizer()
    symbols = "".join(base.encode("ab é中🙂").tokens)
    pieces = {symbols[start : start + size] for start in range(len(symbols)) for size in (1, 2, 3)}
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(sorted(pieces))}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


def sentencepiece():
    pieces = ["▁", "▁a", "b", "ab", "▁▁", "é", "<0xE4>", "<0xB8>", "<0xAD>", "<0x61>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def streamed(tokenizer, ids, stop=(), before=()):
    """The pieces, and how many ids were consumed."""
    hidden = {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    stream, stops, pieces = TextStream(tokenizer, hidden, before), StopFilter(stop), []
    for token in ids:
        pieces.append(stops.push(stream.push(token)))
        if stops.stopped:
            break
    return [*pieces, stops.push(stream.finish(), last=True)], len(pieces)


@pytest.mark.parametrize("tokenizer", [merged_bytes(), sentencepiece()], ids=["bytes", "sentencepiece"])
@given(data=st.data(), stop=st.lists(st.text("ab é中", min_size=1, max_size=3), max_size=3))
def test_a_stream_equals_one_shot_decoding(tokenizer, data, stop):
    ids = data.draw(st.lists(st.integers(0, tokenizer.get_vocab_size() - 1), max_size=60))
    assert "".join(streamed(tokenizer, ids)[0]) == tokenizer.decode(ids)
    pieces, used = streamed(tokenizer, ids, stop)
    whole = tokenizer.decode(ids[:used])
    found = [whole.index(text) for text in stop if text in whole]
    assert "".join(pieces) == whole[: min(found, default=len(whole))]
    assert found or used == len(ids)


@pytest.mark.parametrize("tokenizer", [merged_bytes(), sentencepiece()], ids=["bytes", "sentencepiece"])
@given(data=st.data())
def test_a_prompt_and_its_continuation_spell_all_of_the_ids(tokenizer, data):
    ids = st.integers(0, tokenizer.get_vocab_size() - 1)
    whole_characters = ids.filter(lambda token: "\ufffd" not in tokenizer.decode([token]))
    prompt, answer = (
        data.draw(st.lists(whole_characters, min_size=1, max_size=9)),
        data.draw(st.lists(ids, max_size=20)),
    )
    start, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    assume(whole.startswith(start))
    assert start + "".join(streamed(tokenizer, answer, before=prompt)[0]) == whole


@pytest.mark.parametrize("ids", [[0x80] * 3000, byte_tokenizer().encode("\ufffd" * 1000).ids], ids=["invalid", "real"])
def test_a_run_of_replacement_characters_costs_no_more_as_it_grows(ids):
    tokenizer, lengths = byte_tokenizer(), []
    spy = SimpleNamespace(id_to_token=tokenizer.id_to_token, get_added_tokens_decoder=dict)
    spy.decode = lambda window, **_: lengths.append(len(window)) or tokenizer.decode(window)
    assert "".join(streamed(spy, ids)[0]) == tokenizer.decode(ids)
    assert max(lengths) < 20


def test_one_character_in_two_qwen_tokens():
    tokenizer = Tokenizer.from_file(str(data_file("qwen-tokenizer/tokenizer.json")))
    assert streamed(tokenizer, [51461, 117])[0] == [" ", "根", ""]


@pytest.mark.parametrize("stop", [["cd", "b"], ["b", "cd"]])
@pytest.mark.parametrize("piece", ["abcd", "abcdb"])
def test_of_stop_strings_in_one_piece_the_first_wins(stop, piece):
    stops = StopFilter(stop)
    assert (stops.push(piece), stops.stopped) == ("a", "b")


def test_text_is_held_only_while_it_could_be_a_stop_string():
    tokenizer = byte_tokenizer()
    assert streamed(tokenizer, tokenizer.encode("aENxEND!").ids, ["END"])[0] == ["a", "", "", "ENx", "", "", "", ""]
