"""Images through every front: as people have them, within limits, and cached by their content."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pexpect
import pytest
from PIL import Image

from qwen_runtime import InputError, Model, loaded
from qwen_runtime.cli import chat, generate
from qwen_runtime.text import images
from qwen_runtime.text.pictures import Scaling, decode, open_image
from seeing import PAD, picture, saved, transformers_answer, user
from servers import in_process, serve

INT8 = ("--precision", "int8")
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 6}
PICTURE = picture(96, 160)
PNG = saved(PICTURE)
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"


@pytest.fixture
def path(seeing_export):
    return seeing_export("qwen3_5", *INT8)


@pytest.fixture
def tower_runs(monkeypatch):
    """Of loaded models, and not the gate's."""
    runs = []

    class Counted(loaded.Tower):
        def run(self, pixels):
            runs.append(pixels.shape)
            return super().run(pixels)

    monkeypatch.setattr(loaded, "Tower", Counted)
    return runs


def pixels_of(content):
    return decode(open_image(content, "it"), Scaling(32, 1, 2**20), "it").pixels.astype(int)


def with_orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def test_a_photo_as_people_have_it():
    colour, grey = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))
    greys, sideways = np.stack([grey] * 3, 2), PICTURE.transpose(Image.Transpose.ROTATE_90)
    alpha = np.where(np.arange(160) < 80, 0, 255).astype(np.uint8) * np.ones((96, 1), np.uint8)
    palette = PICTURE.quantize(255)
    cases = {
        "JPEG, on its side": (saved(sideways, "JPEG", exif=with_orientation(6), quality=99, subsampling=0), colour, 2),
        "PNG, on its side": (saved(sideways, exif=with_orientation(6)), colour, 0),
        "TIFF, on its side": (saved(sideways, "TIFF", exif=with_orientation(6)), colour, 0),
        "transparent": (saved(Image.fromarray(np.dstack([colour, alpha]))), np.where(alpha[..., None], colour, 255), 0),
        "palette": (saved(palette), np.asarray(palette.convert("RGB")), 0),
        "transparent palette": (saved(Image.new("P", (160, 96)), "GIF", transparency=0), colour * 0 + 255, 0),
        "grey": (saved(Image.fromarray(grey)), greys, 0),
        "16 bits": (saved(Image.fromarray(grey.astype(np.uint16) * 257)), greys, 0),
        "CMYK": (saved(PICTURE.convert("CMYK"), "JPEG", quality=99), colour, 2),
        "WebP": (saved(PICTURE, "WEBP", lossless=True), colour, 0),
    }
    for name, (content, expected, error) in cases.items():
        assert abs(pixels_of(content) - expected).mean() <= error, name


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (PNG[:-900], "cut short"),
        (saved(PICTURE, "JPEG")[:-900], "cut short"),
        (saved(PICTURE, "WEBP")[:-900], "cut short"),
        (b"", "not a JPEG"),
        (saved(PICTURE, "EPS"), "not a JPEG"),
        (png_that_claims(9000, 9000), "limit"),
        (png_that_claims(11000, 11000), "limit"),
        (png_that_claims(90000, 90000), "limit"),
        (png_that_claims(201, 1), "200 times"),
        (bytes(2**25 + 1), "larger than the limit"),
        ("data:image/png;base64,a", "base64"),
        ("https://example.invalid/a.png", "no URL is fetched"),
        ("no-such.png", "No such file"),
        (3, "must be a path"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_image_gets_its_cause(path, source, words):
    with pytest.raises(InputError, match=words):
        Model(path).generate([{"role": "user", "content": [{"type": "image", "image": source}]}])


def test_limits_come_before_any_decoding(path, monkeypatch):
    monkeypatch.setattr(images, "decode", None)
    with pytest.raises(InputError, match="33 images, and the limit is 32"):
        Model(path).generate([user(*[PNG] * 33)])
    with pytest.raises(InputError, match="leaves no room"):
        Model(path).generate(
            [user(PNG, png_that_claims(4000, 3000), png_that_claims(1024, 1024), PNG)], max_new_tokens=1
        )
    with pytest.raises(InputError, match="video is not supported"):
        Model(path).generate([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}])
    with pytest.raises(InputError, match="only a user's message or a tool's result"):
        Model(path).generate([user(PNG) | {"role": "system"}, user("Hi")])


def test_a_large_image_is_scaled_down(path):
    messages = [user(Image.new("RGB", (4000, 3000)))]
    assert Model(path).tokenize(messages).count(PAD) == 27 * 36
    assert Model(path, image_tokens=50).tokenize(messages).count(PAD) == 6 * 8


def test_typed_image_tokens_stay_text(path):
    typed = "<|vision_start|><|image_pad|><|vision_end|>"
    assert Model(path).tokenize([user(typed, PNG, typed)]).count(PAD) == 15
    with pytest.raises(InputError, match="left 2 places for images, and there are 1"):
        Model(path).tokenize([user(typed, PNG)], allow_control_tokens=True)


@pytest.mark.parametrize("kind", [("qwen3_5", *INT8), ("qwen3_vl", *INT8), ("qwen3_5",), ("qwen3_vl",)], ids=" ".join)
def test_the_cache_keys_on_content(seeing_export, tower_runs, kind):
    model, other = Model(seeing_export(*kind)), picture(96, 160, 1)
    assert model._loaded.viewer.tower._session is None
    model.generate([user(PNG, "What is this picture of?")], **GREEDY)
    before = model.tokenize([user(PNG)]).index(PAD)
    again = model.generate([user(saved(PICTURE, "BMP"), "Who took this picture?")], **GREEDY)
    assert len(tower_runs) == 1 and again.cached_tokens >= before + 15
    changed = model.generate([user(other, "What is this picture of?")], **GREEDY)
    assert len(tower_runs) == 2 and changed.cached_tokens <= before
    model.generate([user("Words come first.", other)], **GREEDY)
    assert len(tower_runs) == 2
    fresh = Model(seeing_export(*kind))
    assert again.token_ids == fresh.generate([user(PNG, "Who took this picture?")], **GREEDY).token_ids


def test_the_disk_cache_drafts_and_scores(path, tmp_path, tower_runs):
    messages, options = [user(picture(256, 256), "What is it?")], GREEDY | {"logprobs": 0, "repetition_penalty": 1.2}
    first = Model(path, cache_dir=tmp_path).generate(messages, speculate=False, **options)
    again = Model(path, cache_dir=tmp_path, draft=path).generate(messages, **options)
    assert (again.token_ids, len(tower_runs)) == (first.token_ids, 1)
    assert Model(path).score(messages, [first.token_ids]) == pytest.approx([sum(first.logprobs)])


def test_the_command_a_batch_and_the_chat(path, tmp_path, capsys, commands):
    (file := tmp_path / "a photo.png").write_bytes(PNG)
    expected = Model(path).generate([user(file, "Hi")], **GREEDY)
    flags = [str(path), "--temperature", "0", "--ignore-eos", "--max-new-tokens", "6"]
    assert generate.main([*flags, "--image", str(file), "--prompt", "Hi", "--json"]) == 0
    parts = [{"type": "image", "image": str(file)}, {"type": "image_url", "image_url": {"url": URL}}]
    lines = [{"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]} for part in parts]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert generate.main([*flags, "--batch", str(tmp_path / "in")]) == 0
    assert [json.loads(line)["token_ids"] for line in capsys.readouterr().out.splitlines()] == [expected.token_ids] * 3

    forced = ["--logit-bias", '{"64": 100}', "--context", str(expected.prompt_tokens + 3)]
    terminal = pexpect.spawn(str(commands / "ort-generate"), [*flags, *forced], encoding="utf-8", dimensions=(40, 400))
    for line, reply in [
        ("/image none.png", "No such file"),
        (f"/image '{file}'", "next message"),
        ("Hi", "aaa\r\n.*is full"),
    ]:
        terminal.expect(r"\x1b\[\?2004h")
        terminal.send(f"{line}\r")
        terminal.expect(reply)
    terminal.close(force=True)


def test_the_chat_keeps_an_image_whose_file_goes_and_sends_no_mistyped_command(path, tmp_path, monkeypatch, capsys):
    def typed():
        file.unlink()
        yield from ["Hi", "/claer", "/imgae a.png", "/tmp is full", "/think", "/exit"]

    (file := tmp_path / "photo.png").write_bytes(PNG)
    prompts = []
    monkeypatch.setattr(chat, "_line_reader", lambda: typed().__next__)
    monkeypatch.setattr(chat, "_answer", lambda _, request: prompts.append(request.tokens) or "Yes.")
    assert chat.run_chat(Model(path)._loaded, {}, [file]) == 0
    assert [tokens.count(PAD) for tokens in prompts] == [15] * 3
    assert capsys.readouterr().err.count("not a command") == 2


def test_the_openai_client_sends_a_png_and_gets_transformers_greedy_tokens(seeing_source, seeing_export):
    source, path = seeing_source("qwen3_5"), seeing_export("qwen3_5")
    ids, tokens, _ = transformers_answer(source, [user(Image.open(io.BytesIO(PNG)), "What is it?")], 12)
    content = [
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
        {"type": "text", "text": "What is it?"},
    ]
    with serve(path) as server:
        asked = {"temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
        answer = server.client.chat.completions.create(
            model="out", messages=[{"role": "user", "content": content}], **asked
        )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 12)
    assert answer.choices[0].message.content == Model(path)._loaded.encoder.tokenizer.decode(tokens).strip() != ""


def test_every_api_shows_the_model_the_same_picture(path, tower_runs):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    item, text = {"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "text", "text": "Hi"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text, block], "is_error": True}
    late = {"role": "system", "content": "Be brief."}
    count = len(Model(path).tokenize([user(PNG, "Hi")]))
    with in_process(path) as server:

        def post(route, **body):
            return (
                server.http.post(f"/v1/{route}", json={"max_tokens": 1, "max_output_tokens": 16} | body)
                .raise_for_status()
                .json()
            )

        assert (
            post("responses", input=[{"role": "user", "content": [item, text | {"type": "input_text"}]}])["usage"][
                "input_tokens"
            ]
            == count
        )
        assert (
            post("messages/count_tokens", messages=[{"role": "user", "content": [block, text]}])["input_tokens"]
            == count
        )
        assert (
            post("messages", messages=[{"role": "user", "content": [block, text]}])["usage"]["cache_read_input_tokens"]
            > 15
        )
        post("messages", messages=[{"role": "user", "content": "?"}, {"role": "user", "content": [result]}, late])
        post("responses", input=[{"type": "function_call_output", "call_id": "1", "output": [item]}])
        large = "data:;base64," + base64.b64encode(saved(PICTURE.resize((1600, 1000)), "BMP")).decode()
        post(
            "chat/completions",
            messages=[{"role": "user", "content": [{"type": "image_url", "image_url": large}]}, late],
        )
    assert tower_runs == [(96, 160, 3), (800, 1280, 3)]


def test_the_server_opens_no_path_and_fetches_no_url(path, tmp_path):
    (file := tmp_path / "secret.png").write_bytes(PNG)
    with in_process(path) as server:
        for name in (str(file), file.as_uri(), f"{server.url}/health"):
            parts = [{"type": "image", key: name} for key in ("image", "path", "url")]
            bodies = [
                ("chat/completions", "messages", part)
                for part in [*parts, {"type": "image_url", "image_url": {"url": name}}]
            ]
            bodies += [("responses", "input", {"type": "input_image", "image_url": name})]
            bodies += [("messages", "messages", {"type": "image", "source": {"type": "url", "url": name}})]
            for route, key, part in bodies:
                refusal = server.http.post(
                    f"/v1/{route}", json={"max_tokens": 1, key: [{"role": "user", "content": [part]}]}
                )
                assert refusal.status_code == 400 and "no URL is fetched" in refusal.text
