import psutil
import pytest

from c_library import Library, RefusalError
from qwen_runtime.format.modelfile import read_metadata
from schemas import RUINOUS_CONSTRAINTS, RUINOUS_TEMPLATES


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"draft": "small.onnx"}, "draft is not supported"),
        ({"adapters": {"a": "b"}}, "b: No such file"),
        ({"cache_dir": "cache"}, "cache_dir is not supported"),
        ({"device": "cuda"}, "device cuda needs its provider"),
        ({"device": "tpu"}, "device must be one of cpu, cuda, webgpu"),
        ({"kernels": "gpu"}, "gpu kernels do not run on cpu"),
        ({"thread": 1}, "unknown option thread"),
        ({"context": 4096}, "this model's 2048"),
        ({"context": 2048, "cache_bytes": 1000}, "more cache_bytes"),
        ({"kernels": "stock", "cache_type": "int8"}, "int8 needs the native ones"),
        ({"onnxruntime": "/no/such.so"}, "cannot load ONNX Runtime from /no/such.so"),
    ],
)
def test_options_of_a_model(tiny, options, words):
    with pytest.raises(RefusalError, match=words):
        Library(tiny, **options)


def test_requests(tiny):
    library = Library(tiny)
    for request, words in [
        ({"adapter": "pirate"}, "there is no adapter 'pirate'"),
        ({"prompt": [{"role": "user", "content": [{"image": "a.png"}]}]}, "takes no images"),
        ({"messages": []}, "either prompt or messages"),
        ({"logit_bias": {"263": 1}}, "no token id from 0 to 262"),
        ({"regex": "("}, "a pattern is not valid"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"prompt": "a" * (2**21 + 1)}, "limit is 2097152"),
        ({"prompt": "word " * 400_000}, "no room to answer"),
        ({"prompt": [{"role": "user", "content": ""}] * 9000}, "limit is 8192"),
        ({"tools": [{"name": "f"}] * 1025}, "limit is 1024"),
        ({"regex": r"(\w*\s?a?){1,200}" * 99}, "too complex"),
        *RUINOUS_CONSTRAINTS,
    ]:
        with pytest.raises(RefusalError, match=words):
            library.generate(**{"prompt": "hi"} | request)
    with pytest.raises(RefusalError, match="cannot embed"):
        library.call("embed", texts=["a"])


def test_a_costly_schema_leaves_nothing_running_and_takes_no_memory(tiny):
    """The alternatives multiply inside properties, through references, where counting them beforehand does not look."""
    either = {str(n): {"anyOf": [{"required": [f"{n}{letter}"]} for letter in "ab"]} for n in range(40)}
    schema = {"$defs": either, "allOf": [{"properties": {"p": {"$ref": f"#/$defs/{name}"}}} for name in either]}
    library, process = Library(tiny), psutil.Process()
    library.generate("hi", regex="a")
    threads, memory = process.num_threads(), process.memory_info().rss
    with pytest.raises(RefusalError, match="too complex"):
        library.generate("hi", json_schema=schema)
    assert process.num_threads() <= threads and process.memory_info().rss < memory + 2**26
    assert not process.children()
    assert library.generate(
        "hi", json_schema={"type": "array", "items": {"const": 1}, "minItems": 2.0, "maxItems": 2.0}
    )


def test_half_an_emoji_ends_no_conversation(tiny):
    half, mended = ([{"role": "tool", "content": text}] for text in ("\ud83c \\ud83c 🙂", "\ufffd \\ud83c 🙂"))
    assert Library(tiny).call("tokenize", messages=half) == Library(tiny).call("tokenize", messages=mended)


def test_templates(tiny, changed):
    for template in [source for source, _ in RUINOUS_TEMPLATES] + ["{% if %}", "{{ " + "(" * 99999]:
        with pytest.raises(RefusalError, match="the chat template"):
            Library(changed(tiny, chat_template=template, style={})).start("hi")


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("", lambda _: b"", "not an ONNX file"),
        ("", lambda whole: whole[: len(whole) // 2], "cut short"),
        ("", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("", lambda whole: whole.replace(b"format_version\x12\x011", b"format_version\x12\x019"), "version 9 is newer"),
        ("", lambda _: b"qwen-onnx adapter\n{}\n", "an adapter, and not a model"),
        (".data", lambda whole: whole[:-1], "cut short"),
        (".data", lambda whole: whole[:-1] + b"x", "from another export"),
        (".data", lambda whole: whole[:99] + bytes([whole[99] ^ 1]) + whole[100:], "stored hash"),
    ],
)
def test_damaged_files(tiny, changed, suffix, damage, words):
    path = changed(tiny)
    file = path.with_name(path.name + suffix)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(RefusalError, match=words) as refusal:
        Library(path)
    assert refusal.value.kind == ("bad_request" if "newer" in words or "adapter" in words else "damaged_file")


def test_each_error_has_its_kind(tiny):
    library = Library(tiny, context=64)
    for kind, attempt in {
        "bad_request": lambda: library.call("detokenize", token_ids=[9999]),
        "context_full": lambda: library.start("a" * 64),
        "out_of_memory": lambda: Library(tiny, context=2048, cache_bytes=1000),
        "failed": lambda: Library(tiny, device="cuda"),
    }.items():
        with pytest.raises(RefusalError) as refusal:
            attempt()
        assert refusal.value.kind == kind
    assert next(Library(tiny).start("hi"))["kind"] == "cancelled"  # that model is closed by then


def test_damaged_metadata(tiny, changed, kernels):
    cut_graph = {"native_graph": read_metadata(tiny).native_graph[:400]}
    for changes, words in [
        ({"data_file": "../other"}, "outside its folder"),
        ({"data_file": "other"}, "missing"),
        ({"tokenizer": "{}x"}, "tokenizer in this export cannot be read"),
        ({"layers": 2**40}, "impossible size"),
        ({"head_dim": 8}, "ONNX Runtime failed"),
        ({"vocab_size": 9999}, "graph and metadata disagree"),
        *[(cut_graph, "native graph is damaged")] * (kernels == "native"),
    ]:
        with pytest.raises(RefusalError, match=words):
            Library(changed(tiny, **changes), kernels=kernels).generate("hi")
