"""The parts of examples/js that need no browser, run in Node."""

import json
import subprocess

import pytest
from pages import EXAMPLE
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from checkpoints import TURN_END, byte_tokenizer, data_file


def evaluate(body, **given):
    """What a JavaScript function's body returns. It sees each of `given` under its name."""
    script = f"""
        import {{ readFileSync }} from "node:fs";
        const {{ {", ".join(given)} }} = JSON.parse(readFileSync(0, "utf8"));
        console.log(JSON.stringify(await (async () => {{ {body} }})()));
    """
    command = ["node", "--input-type=module", "--eval", script]
    done = subprocess.run(command, input=json.dumps(given), cwd=EXAMPLE, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def chunk_sizes(fixed, per_token, stalls=()):
    """Twelve steps' sizes, if a step takes these milliseconds, and those numbered in `stalls` a minute more."""
    body = """
        const chunks = new (await import("./chunks.js")).ChunkSizer();
        return Array.from({ length: 12 }, (_, step) => {
            const { size } = chunks;
            chunks.observe(fixed + size * perToken + 60000 * stalls.includes(step));
            return size;
        });
    """
    return evaluate(body, fixed=fixed, perToken=per_token, stalls=stalls)


@pytest.mark.parametrize("fixed", [0, 300, 800, 5000])
def test_the_chunk_grows_while_the_time_a_token_falls(fixed):
    assert chunk_sizes(fixed, per_token=fixed / 1000) == [4, 16, 64] + [256] * 9


@pytest.mark.parametrize("stall", range(6))
def test_one_slow_step_does_not_hold_the_chunk_down(stall):
    assert chunk_sizes(800, 1, stalls=[stall])[-3:] == [256] * 3


@pytest.mark.parametrize(("per_token", "stalls", "size"), [(10, [], 40), (10, [3], 40), (200, [], 16), (200, [0], 64)])
def test_the_chunk_stops_growing_where_a_longer_step_gains_nothing(per_token, stalls, size):
    assert chunk_sizes(0, per_token, stalls)[-4:] == [size] * 4


def test_the_fixed_cost_settles_at_a_small_share_of_a_step():
    size = chunk_sizes(800, 40)[-1]
    assert 0.15 < 800 / (800 + 40 * size) < 0.3


@pytest.mark.parametrize(
    "text",
    [
        "Can't create a session. ERROR_CODE: 6, ERROR_MESSAGE: std::bad_alloc",
        "Can't create a session. failed to allocate a buffer of size 1900000000.",
        "Array buffer allocation failed",
        "no available backend found. ERR: [wasm] RangeError: WebAssembly.Memory(): could not allocate memory",
    ],
)
def test_a_lack_of_memory_is_still_called_that(text):
    body = """
        const { explain, LoadError } = await import("./failures.js");
        return explain(new LoadError("out.onnx", new Error(text)));
    """
    assert evaluate(body, text=text).startswith("the browser ran out of memory")


def scripted_answer(path, ids, count):
    """The text of an answer of at most `count` tokens, from a model that says `ids`."""
    body = """
        const { Qwen, readMetadata } = await import("./qwen.js");
        const qwen = new Qwen(null, null, readMetadata(readFileSync(path)));
        const promptLength = qwen.encode("hi").length;
        qwen.ort = { Tensor: class { constructor(type, data) { this.data = data; } } };
        qwen.session = {
            inputNames: [],
            run(feeds) {
                const data = new Float32Array(qwen.entry("vocab_size"));
                data[ids[feeds.attention_mask.data.length - promptLength] ?? 0] = 1;
                return { logits: { data } };
            },
        };
        let answer = "";
        for await (const { text } of qwen.stream("hi", count)) answer += text;
        return answer;
    """
    return evaluate(body, path=str(path), ids=ids, count=count)


def test_an_answer_cut_inside_a_character_ends_before_it(tiny):
    ids = byte_tokenizer().encode("a🙂b").ids
    assert [scripted_answer(tiny, ids, count) for count in range(1, 7)] == ["a"] * 4 + ["a🙂", "a🙂b"]


def test_a_replacement_character_that_ends_a_whole_answer_stays(tiny):
    assert scripted_answer(tiny, [*byte_tokenizer().encode("a\ufffd").ids, TURN_END], 9) == "a\ufffd"


TEXTS = [
    "½ ²³ ٣٤",
    "x ²³ Ⅷ ①② १२३ 12345 a1b 3.14",
    "a \x85 b\x85\x85c \ufeff\ufeff d\xa0\u2028 \u3000e\x1c\x1d f",
    "It's I'LL 'd\r\n\r\n\t  end  ",
    "北京 🙂 e\u0301 👩‍👩‍👧",
]


def assert_pythons_ids(tokenizer):
    body = """
        const tokenizer = (await import("./tokenizer.js")).makeTokenizer(JSON.parse(saved));
        return texts.map((text) => tokenizer.encode(text, { add_special_tokens: false }).ids);
    """
    expected = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]
    assert evaluate(body, saved=tokenizer.to_str(), texts=TEXTS) == expected


@pytest.mark.parametrize("individual_digits", [True, False])
def test_numerals_and_spaces_of_any_script_get_pythons_ids(individual_digits):
    # Merges that cross the splits, so that any other split gives other ids.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    steps = [pre_tokenizers.Digits(individual_digits), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert_pythons_ids(tokenizer)


def test_qwens_tokenizer_gives_pythons_ids():
    assert_pythons_ids(Tokenizer.from_file(str(data_file("qwen-tokenizer/tokenizer.json"))))
