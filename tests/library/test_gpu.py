from concurrent.futures import ThreadPoolExecutor

import pytest

from c_library import Library, RefusalError, assert_same
from checkpoints import some_ids
from devices import DEVICE
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata
from seeing import data_url, picture, saved

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="QWEN_ONNX_TEST_DEVICE names no GPU")


@pytest.mark.parametrize("made", [("qwen3",), ("qwen3_5_moe", "--precision", "int8")], ids=lambda made: made[0])
def test_replies_are_pythons_alone_and_in_a_batch(export_of, made):
    library, model = (host(export_of(*made), device=DEVICE, context=512) for host in (Library, Model))
    assert (library.call("info")["kernels"], library.call("info")["device"]) == ("gpu", DEVICE)
    prompts = [some_ids(45) + some_ids(3, seed) for seed in range(3)]
    options = {"max_new_tokens": 8, "ignore_eos": True}
    alone = [assert_same(library, model, prompt, **options) for prompt in prompts]
    assert alone[-1]["cached_tokens"] >= 48 - 6
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda prompt: library.generate(prompt, **options)["token_ids"], prompts))
    assert together == [each["token_ids"] for each in alone]


def test_an_image(seeing_export):
    library, model = (host(seeing_export("qwen3_vl"), device=DEVICE, context=512) for host in (Library, Model))
    question = {"role": "user", "content": [{"image": data_url(saved(picture(70, 130)))}, "What?"]}
    assert_same(library, model, [question], max_new_tokens=8)


def test_a_gpu_that_differs_from_the_cpu_is_refused(export_of, changed):
    probe = read_metadata(export_of("qwen3")).gpu_probe
    swapped = probe | {"endings": probe["endings"][::-1]}
    with pytest.raises(RefusalError, match="gives wrong results for this model: on shared pages"):
        Library(changed(export_of("qwen3"), gpu_probe=swapped), device=DEVICE, context=512)
