"""Messages as clients really send them, and past items that must not end a conversation."""

import base64
import json
import struct
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from qwen_runtime import InputError, Model
from qwen_runtime.prepare.shortening import newest_turns
from qwen_runtime.text.pictures import Scaling, decode
from seeing import PAD, picture, saved, user
from servers import in_process

PICTURE = picture(320, 640)
PNG = saved(PICTURE)
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"
ANSWER = {"role": "assistant", "content": "Yes."}


@pytest.fixture
def path(seeing_export):
    return seeing_export("qwen3_5", "--precision", "int8")


def pads(model, *parts):
    return model.tokenize([{"role": "user", "content": list(parts)}]).count(PAD)


def shown(model, messages):
    return model._loaded.encoder.detokenize(model.tokenize(messages))


def test_an_image_in_each_clients_spelling(path, tmp_path):
    (file := tmp_path / "a b.png").write_bytes(PNG)
    unpadded = base64.urlsafe_b64encode(PNG + b"\0" * (-len(PNG) % 3 + 1)).decode().rstrip("=")
    model, blank = Model(path), {"text": "", "refusal": None, "video": None, "input_audio": {"data": ""}}
    for part in [
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}} | blank,
        {"image_url": URL},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "image", "base64": DATA},
        {"image_pil": PICTURE},
        {"image": f"file://{file}"},
        {"image": file.as_uri()},
        {"image": f"data:image/png;base64,{unpadded}"},
        {"image": f"data:image/png;base64,{quote(DATA, safe='')}"},
    ]:
        assert pads(model, part) == 10 * 20, str(part)[:60]
    with pytest.raises(InputError, match="both text and an image"):
        pads(model, {"type": "text", "text": "a", "image_url": URL})


def test_a_parts_own_size_counts_as_in_qwen_vl_utils(path):
    model, image = Model(path), {"type": "image", "image": PNG}
    assert pads(model, image | {"max_pixels": 50 * 1024}) == 5 * 10
    assert pads(model, image | {"min_pixels": 800 * 1024.0, "max_pixels": None}) == 20 * 40
    assert pads(model, image | {"resized_height": 100, "resized_width": 100}, image) == 3 * 3 + 200
    assert pads(model, {"image_url": {"url": URL, "max_pixels": 50 * 1024}}) == 50
    assert pads(model, {"image_url": {"url": Image.new("RGB", (999, 999)), "detail": "low"}}) == 16 * 16
    for sizes, words in [
        ({"resized_height": 64}, "give both"),
        ({"max_pixels": "many"}, "whole number"),
        ({"min_pixels": 2**21}, "image_tokens allows"),
        ({"resized_height": 2000, "resized_width": 2000}, "image_tokens allows"),
    ]:
        with pytest.raises(InputError, match=words):
            pads(model, image | sizes)


def test_the_server_reads_sizes_and_refuses_what_it_would_pass_over(path):
    with in_process(path) as server:

        def tokens(part, **more):
            body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1} | more
            answer = server.http.post("/v1/chat/completions", json=body).json()
            return answer["usage"]["prompt_tokens"] if "usage" in answer else answer["error"]["param"]

        image, small = {"type": "image_url", "image_url": {"url": URL}}, {"max_pixels": 50 * 1024}
        assert tokens(image) - 150 == tokens(image | small) == tokens(image, mm_processor_kwargs=small)
        for name, value in [("mm_processor_kwargs", {"do_resize": False}), ("chat_template", "a"), ("documents", [{}])]:
            assert tokens(image, **{name: value}) == name
        part = {"type": "input_image", "image_url": URL} | small
        asked = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
        assert server.client.responses.create(**asked).usage.input_tokens == tokens(image | small)


@pytest.mark.parametrize("source", [PNG[:-900], b"%PDF-1.7", "https://example.invalid/a.png", "gone.png"], ids=len)
def test_a_past_image_that_cannot_be_read_gives_way_to_a_note(path, caplog, source):
    text = shown(Model(path), [{"role": "user", "content": [{"image": source}, "a"]}, ANSWER, user(PNG)])
    assert "[An image was left out here, because it could not be read.]a" in text
    assert text.count("<|image_pad|>") == 200 and "is left out" in caplog.text


def test_the_oldest_screenshots_make_room_eight_at_a_time(path):
    model, shot = Model(path), user(saved(picture(64, 64))) | {"role": "tool"}
    texts = [shown(model, [user("Go."), *[shot] * count]) for count in (32, 33, 40, 41)]
    assert [text.count("too many later ones") for text in texts] == [0, 8, 8, 16]
    assert texts[2].startswith(texts[1].rpartition("<|im_start|>")[0])  # so the cache still serves


def test_every_protocol_goes_on_after_a_tools_image_or_half_an_emoji(tiny):
    image = {"type": "image", "source": {"type": "base64", "data": DATA}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DATA}}
    blocks = [image, pdf, {"type": "text", "text": "cut \ud83c"}]
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_file", "file_data": DATA}]
    bodies = {
        "chat/completions": {"messages": [user("a"), {"role": "tool", "content": blocks}]},
        "messages": {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": blocks}]}]},
        "responses": {
            "input": [{"type": "web_search_call"}, {"type": "function_call_output", "output": [*parts, blocks[2]]}]
        },
    }
    with in_process(tiny) as server:
        for route, body in bodies.items():
            limit = {"max_output_tokens" if route == "responses" else "max_tokens": 1}
            answer = server.http.post(f"/v1/{route}", content=json.dumps(body | limit))
            assert answer.status_code == 200, answer.text
        ids = server.http.post("/tokenize", content=json.dumps(bodies["chat/completions"])).json()["tokens"]
    model = Model(tiny)
    assert ids == model.tokenize(bodies["chat/completions"]["messages"])
    assert "cannot see images.][Content of type document was left out here, because it cannot be read.]cut \ufffd" in (
        model._loaded.encoder.detokenize(ids)
    )


def test_a_document_of_text_is_read(tiny):
    def count(*content):
        body = {"messages": [{"role": "user", "content": list(content)}]}
        return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    with in_process(tiny) as server:
        document = {"type": "document", "title": "T", "source": {"type": "text", "data": "words"}}
        assert count(document) == count({"type": "text", "text": "T\nwords"})


@pytest.mark.parametrize("past", [[user("a"), ANSWER] * 4100, [user("a" * 2**21), ANSWER] * 2], ids=["many", "long"])
def test_shortening_knows_every_limit(tiny, past):
    kept = newest_turns(Model(tiny)._loaded.encoder, [*past, user("b")], {}, 100)
    assert kept[-1] == user("b") and len(kept) < 9


def pixels_of(content):
    return decode(content, Scaling(32, 1, 2**20), "it").pixels.astype(int)


def test_malformed_exif_is_seen_as_a_viewer_shows_it():
    sideways = PICTURE.transpose(Image.Transpose.ROTATE_90)
    # An orientation, and a resolution that is text where a fraction belongs.
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    turned = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    for image, exif in [(sideways, turned), (PICTURE, b"Exif\0\0nonsense"), (PICTURE, b"Exif\0\0II*\0")]:
        for kind, options in [("JPEG", {"quality": 99, "subsampling": 0}), ("PNG", {})]:
            assert abs(pixels_of(saved(image, kind, exif=exif, **options)) - np.asarray(PICTURE)).mean() < 2


@pytest.mark.parametrize("mode", sorted({*Image.MODES} - {"F"}))
def test_every_mode_is_seen(mode):
    grey = Image.new("L", (32, 32), 200)
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, grey.size, bytes([200]) * 2048)
    else:
        image = grey.convert({"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}.get(mode, "L")).convert(mode)
    assert abs(pixels_of(image).mean() - 200) < 6


def test_pixels_of_no_known_range_are_refused_by_that_cause():
    for image in (Image.new("F", (32, 32)), Image.new("I", (32, 32), 2**20), Image.new("I", (32, 32), -1)):
        with pytest.raises(InputError, match="no known range"):
            pixels_of(saved(image, "TIFF"))


def test_the_same_bytes_in_another_shape_are_another_image():
    tall, wide = (decode(Image.new("RGB", size), Scaling(32, 1, 2**20), "it") for size in [(32, 64), (64, 32)])
    assert tall.pixels.tobytes() == wide.pixels.tobytes() and tall.digest != wide.digest
