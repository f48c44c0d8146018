import numpy as np
import pytest
from PIL import Image

from c_library import Library, RefusalError, assert_same
from qwen_runtime import Model
from seeing import data_url, picture, saved, user

INT8 = ("--precision", "int8", "--no-verify")


def asking(*images):
    return [{"role": "user", "content": [part for image in images for part in ({"image": image}, "and")]}]


def logprobs(host, image):
    answer = host.generate(asking(image), max_new_tokens=1, logprobs=5)
    return sorted((answer["top_logprobs"] if isinstance(answer, dict) else answer.top_logprobs)[0].values())


@pytest.mark.parametrize(("family", "flags"), [("qwen3_5", INT8), ("qwen3_vl", ())])
def test_a_chat_about_images_is_pythons(seeing_export, family, flags, kernels, tmp_path):
    library, model = (host(seeing_export(family, *flags), kernels=kernels) for host in (Library, Model))
    picture(600, 500).save(tmp_path / "a é.png")  # of more tokens than one chunk
    images = [(tmp_path / "a é.png").as_uri(), data_url(saved(picture(70, 200, seed=1)))]
    first = assert_same(library, model, chat := asking(*images), ignore_eos=True)
    again = assert_same(library, model, [*chat, {"role": "assistant", "content": "So."}, user("Why?")])
    assert again["cached_tokens"] >= first["prompt_tokens"] - 6
    assert assert_same(library, model, asking(images[0], data_url(saved(picture(70, 200)))))["cached_tokens"] < 330


def test_files_of_every_kind_give_pythons_pixels(seeing_export):
    library, model = (host(seeing_export("qwen3_vl")) for host in (Library, Model))
    plain, turned = picture(90, 150), Image.Exif()
    clear = Image.merge("RGBA", [*plain.split(), picture(90, 150, seed=1).convert("L")])
    deep = Image.fromarray(np.asarray(plain.convert("L")).astype(np.uint16) * 256 + 200)
    lossless = [saved(plain, kind, lossless=True) for kind in ("BMP", "TIFF", "GIF", "WEBP")]
    lossless += [saved(clear), saved(clear.convert("LA")), saved(plain.convert("P"), transparency=3), saved(deep)]
    lossless += [saved(plain.convert(mode)) for mode in ("1", "L")] + [saved(plain, "WEBP")]
    for turned[274] in range(2, 9):
        lossless.append(saved(plain, exif=turned))
    png = lossless[-2]
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    lossless.append(png[:start] + png[end:-12] + png[start:end] + png[-12:])  # as ImageMagick saves it
    lossless += [
        saved(plain, "WEBP", lossless=True, xmp=b'<x tiff:Orientation="6"/>'),
        saved(plain, "TIFF", exif=turned),
    ]
    for number, image in enumerate(map(data_url, lossless)):
        np.testing.assert_allclose(logprobs(library, image), logprobs(model, image), atol=1e-5, err_msg=str(number))
    # Two decoders of JPEG round otherwise, by far less than the format loses.
    for options in [{}, {"progressive": True}, {"exif": turned}]:
        for mode in ("RGB", "L", "CMYK"):
            image = data_url(saved(plain.convert(mode), "JPEG", **options))
            np.testing.assert_allclose(logprobs(library, image), logprobs(model, image), atol=0.02, err_msg=mode)


def test_limits(seeing_export, tmp_path):
    path, file = seeing_export("qwen3_vl"), tmp_path / "a.png"
    picture(300, 300).save(file)
    assert_same(Library(path, image_tokens=9), Model(path, image_tokens=9), asking(str(file)))
    for image, words in [
        (str(file), "no path is opened"),
        (data_url(saved(Image.new("1", (8200, 8200)))), "the limit is 67108864"),
        (data_url(bytes(2**25 + 1)), "limit of 33554432 bytes"),
        (data_url(saved(Image.new("F", (9, 9)), "TIFF")), "image 1"),
        (data_url(saved(picture(300, 300), "JPEG")[:2000]), "cut short"),
    ]:
        with pytest.raises(RefusalError, match=words):
            Library(path, image_paths=False).start(asking(image))
