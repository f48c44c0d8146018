from concurrent.futures import ThreadPoolExecutor

import pytest

from adapters import make_adapter
from c_library import Library, RefusalError, assert_same
from checkpoints import export, some_ids
from qwen_runtime import Model


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def files(request, checkpoint_of, export_of, tmp_path_factory):
    base, folder = export_of(request.param, "--precision", "int8"), tmp_path_factory.mktemp("adapters")
    sources = {name: make_adapter(folder / name, checkpoint_of(request.param), seed) for seed, name in enumerate("ab")}
    return base, {name: export(sources[name], folder / f"{name}.adapter", "--for", str(base)) for name in sources}


def test_each_gives_pythons_tokens_alone_and_in_a_batch(files):
    (library, model), prompt = (host(files[0], adapters=files[1]) for host in (Library, Model)), some_ids(70)

    def tokens(name):
        return tuple(assert_same(library, model, prompt, adapter=name, ignore_eos=True)["token_ids"])

    alone = list(map(tokens, [None, "a", "b"]))
    with ThreadPoolExecutor(6) as pool:
        assert len(set(alone)) == 3 and list(pool.map(tokens, [None, "a", "b"] * 2)) == alone * 2


def test_refusals(files, export_of, tmp_path):
    (base, adapters), whole = files, files[1]["a"].read_bytes()
    for content, words, kind in [
        (whole[:-1], "damaged or cut short", "damaged_file"),
        (whole[:30], "damaged or cut short", "damaged_file"),
        (whole.replace(b'"format_version": 1', b'"format_version": 2'), "version 2 is newer", "bad_request"),
        (b"", "not a converted adapter", "bad_request"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(RefusalError, match=f"bad: .*{words}") as refusal:
            Library(base, adapters={"a": tmp_path / "bad"})
        assert refusal.value.kind == kind
    with pytest.raises(RefusalError, match="was made for another export"):
        Library(export_of("qwen3"), adapters=adapters)
    with pytest.raises(RefusalError, match="only on the native kernels"):
        Library(base, adapters=adapters, kernels="stock")
