"""The cache that outlives the process. Whatever happens to its files, the answer is the same."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from checkpoints import some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.cache import entries
from qwen_runtime.cli import generate

INT8 = ("--precision", "int8")
PROMPT = some_ids(200)
WRITER = """
import sys, qwen_runtime, random
model = qwen_runtime.Model(sys.argv[1], cache_dir=sys.argv[2], cache_dir_bytes=int(sys.argv[3]), threads=1)
while True:
    model.generate(eval(sys.argv[4])[: random.randrange(200)] + random.choices(range(256), k=99), max_new_tokens=1)
    print(flush=True)
"""


@pytest.fixture(params=["qwen3", "qwen3_5"])
def path(request, export_of):
    return export_of(request.param, *INT8)


def ask(path, prompt=PROMPT, **loading):
    """In a model of its own, as after a restart. Returns all bits of the answer, and the tokens that were reused."""
    with Model(path, **loading) as model:
        result = model.generate(prompt, max_new_tokens=40, logprobs=1, temperature=0, ignore_eos=True)
    return (result.token_ids, result.logprobs), result.cached_tokens


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("cache_type", ["fp16", "int8"])
def test_a_restart_keeps_the_prompt_and_the_answer(path, tmp_path, cache_type):
    disk = {"cache_dir": tmp_path / "cache", "cache_type": cache_type}
    expected, cached = ask(path, **disk)
    assert cached == 0 and expected == ask(path, cache_type=cache_type)[0]
    again, cached = ask(path, **disk)
    assert again == expected and cached >= 192
    turn = PROMPT + expected[0] + some_ids(9)
    again, cached = ask(path, turn, **disk)
    assert again == ask(path, turn, cache_type=cache_type)[0] and cached >= 224
    assert {each.stat().st_mode & 0o077 for each in [disk["cache_dir"], *disk["cache_dir"].rglob("*")]} == {0}


def test_the_disk_goes_on_where_memory_ends(path, tmp_path):
    expected, _ = ask(path, cache_dir=tmp_path)
    with Model(path, cache_dir=tmp_path) as model:
        short = model.generate(PROMPT[:45], max_new_tokens=3, temperature=0).token_ids
        result = model.generate(PROMPT, max_new_tokens=40, logprobs=1, temperature=0, ignore_eos=True)
        assert (result.token_ids, result.logprobs) == expected and result.cached_tokens >= 192
        assert model.generate(PROMPT[:45], max_new_tokens=3, temperature=0).token_ids == short


def test_nothing_is_shared_with_other_settings(export_of, tmp_path, monkeypatch):
    path = export_of("qwen3", *INT8)
    ask(path, cache_dir=tmp_path)
    assert ask(path, cache_dir=tmp_path, cache_type="fp32")[1] == 0
    assert ask(export_of("llama", *INT8), cache_dir=tmp_path)[1] == 0
    assert ask(path, [9, *PROMPT[1:]], cache_dir=tmp_path)[1] == 0
    monkeypatch.setenv("QWEN_ONNX_INSTRUCTION_SET", "scalar")
    assert ask(path, cache_dir=tmp_path)[1] == 0


def test_any_damaged_entry_is_a_miss_and_is_written_again(path, tmp_path):
    expected, _ = ask(path, cache_dir=tmp_path)
    files, whole, misses = files_in(tmp_path), ask(path, cache_dir=tmp_path)[1], 0
    for index, file in enumerate(files):
        content, other = file.read_bytes(), files[index - 1].read_bytes()
        damages = [content[:-20], content[:99] + bytes([content[99] ^ 1]) + content[100:], b"", other, content + b"?"]
        file.write_bytes(damages[index % len(damages)])
        answer, cached = ask(path, cache_dir=tmp_path)
        assert answer == expected
        misses += cached < whole
    assert misses >= 6
    assert ask(path, cache_dir=tmp_path) == (expected, whole)


def test_the_oldest_go_first_and_a_prompt_keeps_its_start(export_of, tmp_path):
    path, disk = export_of("qwen3", *INT8), {"cache_dir": tmp_path, "cache_dir_bytes": 17 * 8208}  # 17 pages
    (tmp_path / "notes.txt").write_text("mine")
    first, second, third = (some_ids(200, seed) for seed in range(3))
    for prompt in (first, second, first, third):
        ask(path, prompt, **disk)
        assert sum(file.stat().st_size for file in files_in(tmp_path)) <= disk["cache_dir_bytes"] + len("mine")
    assert [ask(path, prompt, **disk)[1] for prompt in (first, third, second)] == [192, 192, 96]
    ask(path, long := some_ids(900, 7), **disk)
    assert ask(path, long, **disk)[1] == 17 * 32
    assert (tmp_path / "notes.txt").exists()


def test_a_full_disk_or_a_deleted_folder_loses_only_entries(path, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(entries, "_hash", full)
        assert ask(path, cache_dir=tmp_path) == ask(path)
    assert caplog.text.count("No space left") == 1 and not files_in(tmp_path)
    with Model(path, cache_dir=tmp_path) as model:
        for seed in range(3):
            shutil.rmtree(tmp_path, ignore_errors=True)
            model.generate(some_ids(99, seed), max_new_tokens=1)
            model.generate(some_ids(99, 9 + seed), max_new_tokens=1)
    assert files_in(tmp_path)


def test_two_processes_that_are_killed(export_of, tmp_path):
    path, limit = export_of("qwen3_5", *INT8), 2_000_000
    command = [sys.executable, "-c", WRITER, path, tmp_path, str(limit), str(PROMPT)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for _ in range(40) for writer in writers)
        assert ask(path, cache_dir=tmp_path, cache_dir_bytes=limit)[0] == ask(path)[0]
    finally:
        for writer in writers:
            writer.kill()
    assert [writer.communicate()[1] for writer in writers] == [b"", b""]
    assert ask(path, cache_dir=tmp_path, cache_dir_bytes=limit)[0] == ask(path)[0]
    assert sum(file.stat().st_size for file in files_in(tmp_path)) < 1.2 * limit


def test_refusals(export_of, tiny, tmp_path, capsys):
    path = export_of("qwen3", *INT8)
    assert generate.main([str(tiny), "--kernels", "stock", "--cache-dir", str(tmp_path), "--prompt", "Hi"]) == 1
    assert "cache_dir can run only on the native kernels" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot be the cache folder"):
        Model(path, cache_dir=path)
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages").chmod(0o755)
    with pytest.raises(InputError, match="other users can reach it"):
        Model(path, cache_dir=tmp_path)
