"""A hub id to an answer, through the hub's real client."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time

import onnx
import pytest
import transformers
from fastapi.testclient import TestClient
from filelock import FileLock
from huggingface_hub import constants, hf_api, scan_cache_dir, snapshot_download
from mock_hub import MockHub

from adapters import make_adapter
from checkpoints import make_checkpoint
from ggufs import write_gguf
from mtp_heads import add_mtp_head
from qwen_export.cli import kept as kept_command
from qwen_export.read.provenance import provenance
from qwen_export.read.source import locate
from qwen_export.write import bundle
from qwen_runtime import InputError, Model
from qwen_runtime.cli import bench, exporting, generate, info, serve
from qwen_runtime.hub.inventory import inventory
from qwen_runtime.hub.kept import is_whole

ASKED = {"max_new_tokens": 4, "temperature": 0}
FLAGS = ["--prompt", "hi", "--max-new-tokens", "4", "--temperature", "0", "--json"]
FOREIGN = onnx.helper.make_model(onnx.helper.make_graph([], "other", [], []), producer_name="optimum")
FOREIGN = FOREIGN.SerializeToString()
CHECKPOINT = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """For this process, whose client has read its settings, and for those that it starts."""
    with MockHub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf/hub"}
        settings |= {"HF_HUB_OFFLINE": 0, "HF_TOKEN": "", "XDG_CACHE_HOME": tmp_path / "cache"}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        read = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
        read |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in read.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.chdir(tmp_path)
        yield hub
        hub.shutdown()


@pytest.fixture
def int8(export_of):
    return export_of("qwen3", "--precision", "int8")


def files_of(export, folder=""):
    return {folder + path.name: path for path in export.parent.glob("out.onnx*")}


def answer(given, **loading):
    return Model(given, **loading).generate("hi", **ASKED).token_ids


def exporter_is(monkeypatch, code):
    monkeypatch.setattr(exporting, "_EXPORTER", [sys.executable, "-c", code])


def copying(export):
    """An exporter's code."""
    copies = f"shutil.copy({str(export)!r}, out); shutil.copy({f'{export}.data'!r}, os.path.dirname(out))"
    return f"import os, shutil, sys; out = sys.argv[2]; {copies}"


def test_an_export_is_downloaded_alone_and_once(hub, int8, kernels):
    hub.publish("me/model", files_of(int8, "cpu/") | CHECKPOINT | {"onnx/model.onnx": FOREIGN, "empty.onnx": b""})
    assert answer("me/model", kernels=kernels) == answer(int8, kernels=kernels)
    assert hub.downloads == ["cpu/out.onnx", "cpu/out.onnx.data"]
    hub.requests.clear()
    assert answer("me/model", kernels=kernels) == answer(int8, kernels=kernels)
    assert hub.requests == []


def test_the_watch_follows_the_link_to_the_weights(hub, int8, tmp_path):
    hub.publish("me/model", files_of(int8))
    model, [link] = Model("me/model"), tmp_path.glob("hf/hub/*/snapshots/*/out.onnx.data")
    link.resolve().chmod(0o644)
    link.resolve().write_bytes(bytes(link.stat().st_size))
    with pytest.raises(RuntimeError, match="overwritten"):
        model.generate("hi", **ASKED)


def test_one_of_several_is_named(hub, int8, tiny):
    hub.publish("me/model", files_of(int8, "a/") | files_of(tiny, "b/") | {"other.onnx": FOREIGN})
    for given in ("me/model", "me/model:other.onnx", "me/model:absent.onnx"):
        with pytest.raises(InputError, match=r"give me/model:a/out\.onnx or me/model:b/out\.onnx$"):
            Model(given)
    assert hub.downloads == []
    assert [Model(f"me/model:{folder}/out.onnx").info.precision for folder in "ab"] == ["int8", "fp32"]


def test_the_hub_layout_names_its_own(hub, int8, tiny):
    config = json.dumps({"model": {"decoder": {"filename": "onnx/out.onnx"}}}).encode()
    hub.publish("me/model", files_of(tiny) | files_of(int8, "onnx/") | {"genai_config.json": config})
    assert Model("me/model").info.precision == "int8"


def test_an_id_stays_at_its_commit_until_a_branch_is_named(hub, int8, tiny, caplog):
    first = hub.publish("me/model", files_of(tiny))
    pickled = pickle.dumps(Model("me/model", slots=2))
    hub.publish("me/model", files_of(int8))
    names = ["me/model", "me/model@main", "me/model", f"me/model@{first}"]
    assert [Model(name).info.precision for name in names] == ["fp32", "int8", "int8", "fp32"]
    hub.is_down = True
    assert pickle.loads(pickled).info.precision == "fp32"
    assert Model("me/model@main").info.precision == "int8"
    assert "out of reach" in caplog.text


def test_a_pickle_downloads_on_another_machine(hub, int8, tmp_path):
    hub.publish("me/model", files_of(int8))
    pickled = pickle.dumps(Model("me/model"))
    shutil.rmtree(tmp_path / "hf")
    assert pickle.loads(pickled).generate("hi", **ASKED).token_ids == answer(int8)


def test_offline_what_the_client_has_downloaded_is_used(hub, int8, monkeypatch):
    hub.publish("me/model", files_of(int8))
    snapshot_download("me/model", ignore_patterns="*.md")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer("me/model") == answer(int8)
    with pytest.raises(InputError, match="no such file or folder, and the hub did not serve it"):
        Model("me/other")


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        (CHECKPOINT, "me/model", "checkpoint.*`ort-generate me/model --prompt Hi`.*`export-onnx me/model out.onnx`"),
        (CHECKPOINT, "me/modle", "no such file or folder, and no such model on the hub.*HF_TOKEN"),
        (CHECKPOINT, "me/model@v9", "no revision v9"),
        ({"config.json": b"{}", "onnx/model.onnx": FOREIGN}, "me/model", "another tool"),
        ({"q4.gguf": b"GGUF"}, "me/model", "GGUF files; give me/model:q4.gguf"),
        ({"README.md": b""}, "me/model", "neither"),
    ],
)
def test_a_refusal_says_what_to_do(hub, files, given, words):
    hub.publish("me/model", files)
    with pytest.raises(InputError, match=words):
        Model(given)
    assert set(hub.downloads) <= {"config.json"}


def test_a_graph_that_was_uploaded_without_its_weights(hub, int8):
    hub.publish("me/model", {"out.onnx": int8})
    with pytest.raises(InputError, match=r"without out\.onnx\.data"):
        Model("me/model")


def test_a_gated_repository_needs_the_token(hub, int8, monkeypatch):
    hub.publish("me/export", files_of(int8))
    hub.publish("me/checkpoint", CHECKPOINT)
    hub.gated = {"me/export", "me/checkpoint"}
    for name in hub.gated:
        with pytest.raises(InputError, match=r"is gated.*HF_TOKEN"):
            Model(name)
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert answer("me/export") == answer(int8)


@pytest.mark.parametrize("given", ["models/out.onx", "absent/out.onnx", "models/out", "./x/y", "x/y/z", "out"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, capsys, given):
    (tmp_path / "models").mkdir()
    assert generate.main([given, *FLAGS]) == 1
    assert f"{given}: no such file" in capsys.readouterr().err
    with pytest.raises(InputError, match="no such file"):
        Model(given)
    assert hub.requests == []


def test_a_checkpoint_is_exported_once_for_two_commands(hub, int8, capsys):
    """.ci/check-install runs the real exporter."""
    hub.publish("me/model", CHECKPOINT | {"onnx/model.onnx": FOREIGN})
    exporter = f"{copying(int8)}; print('exporter ran', *sys.argv[3:], file=sys.stderr)"
    code = f"""
import sys
from qwen_runtime.cli import exporting, generate
exporting._EXPORTER = [sys.executable, "-c", {exporter!r}]
sys.exit(generate.main(["me/model", *{FLAGS[2:]}]))
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    both = [subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) for _ in "ab"]
    for process in both:
        process.stdin.write("hi")
        process.stdin.close()
    outputs, notices = [each.stdout.read() for each in both], "".join(each.stderr.read() for each in both)
    assert [each.wait() for each in both] == [0, 0], notices
    assert [json.loads(output)["token_ids"] for output in outputs] == [answer(int8)] * 2
    assert notices.count("exporter ran") == notices.count("--precision int5`") == 1
    assert f"is kept as {os.environ['XDG_CACHE_HOME']}" in notices
    assert "onnx/model.onnx" not in hub.downloads
    hub.requests.clear()
    assert answer("me/model") == answer(int8)
    assert bench.main(["me/model", "--runs", "1", "--new-tokens", "1", "--depths", "4"]) == 0
    assert (hub.requests, capsys.readouterr().err) == ([], "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_an_export_that_is_cut_short_is_run_again(hub, int8, tmp_path, monkeypatch, capsys):
    hub.publish("me/model", CHECKPOINT)
    half = f"import os, shutil, sys, time; shutil.copy({str(int8)!r}, sys.argv[2]); "
    exporter_is(monkeypatch, half + "os.kill(os.getpid(), 9)")
    assert generate.main(["me/model", *FLAGS]) == 1
    assert "ended by signal 9" in capsys.readouterr().err
    stop_parent = f"open('pid', 'w').write(str(os.getpid())); time.sleep(0.1); os.kill(os.getppid(), {signal.SIGTERM})"
    exporter_is(monkeypatch, f"{half}{stop_parent}; time.sleep(60)")
    with pytest.raises(SystemExit):
        generate.main(["me/model", *FLAGS])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
    exporter_is(monkeypatch, copying(int8))
    assert generate.main(["me/model", *FLAGS]) == 0


def test_the_server_exports_an_id_and_answers_to_it(hub, int8, monkeypatch, capsys):
    hub.publish("me/model", CHECKPOINT)
    assert info.main(["me/model"]) == 1  # it only looks
    exporter_is(monkeypatch, copying(int8))
    listed = []

    def ask(server, sockets):
        sockets[0].close()
        listed.extend(TestClient(server.config.app, "http://localhost").get("/v1/models").json()["data"])

    monkeypatch.setattr("uvicorn.Server.run", ask)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("qwen_runtime.server.request_log.log_to_standard_error", lambda: None)
    assert serve.main(["me/model", "--port", "0", "--context", "64"]) == 0
    assert [model["id"] for model in listed] == ["me/model"]
    assert info.main(["me/model", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["precision"] == "int8"


def test_without_the_exporter_one_line_says_what_to_install(hub, monkeypatch, capsys):
    hub.publish("me/model", CHECKPOINT)
    monkeypatch.setitem(sys.modules, "qwen_export", None)
    assert generate.main(["me/model", *FLAGS]) == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if "me/model" in line]
    assert "pip install" in line


def test_a_path_or_a_known_id_imports_no_client(hub, int8):
    hub.publish("me/model", files_of(int8))
    Model("me/model")
    code = f"""
import sys
from qwen_runtime.cli.generate import main
assert [main([given, *{FLAGS}]) for given in ({str(int8)!r}, "me/model")] == [0, 0]
assert not sys.modules.keys() & {{"huggingface_hub", "filelock", "torch", "qwen_export"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_clients_cache_knows_what_main_is(hub, int8, monkeypatch):
    """Or `hf cache prune` would delete it, and nothing would find it offline."""
    exporter_is(monkeypatch, copying(int8))
    hub.publish("me/export", files_of(int8))
    hub.publish("me/checkpoint", CHECKPOINT)
    assert generate.main(["me/export", *FLAGS]) == generate.main(["me/checkpoint", *FLAGS]) == 0
    assert [each.refs for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos for each in repo.revisions] == [
        {"main"}
    ] * 2


def test_offline_a_sharded_snapshot_that_transformers_fetched_is_found(hub, tmp_path, monkeypatch):
    source = make_checkpoint(tmp_path / "source", shard_size="100KB")
    hub.publish("me/model", {path.name: path for path in source.iterdir()} | {"preprocessor_config.json": b"{}"})
    transformers.AutoModelForCausalLM.from_pretrained("me/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        locate("me/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    transformers.AutoTokenizer.from_pretrained("me/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len({header.file for header in locate("me/model")[0].headers().values()}) > 1


def flip_a_bit(path, place):
    path.chmod(0o644)
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_download_with_one_bad_bit_is_fetched_again(hub, int8, tmp_path):
    hub.publish("me/model", files_of(int8))
    expected = answer("me/model")
    flip_a_bit(next(tmp_path.glob("hf/hub/*/snapshots/*/out.onnx.data")).resolve(), 999)
    assert answer("me/model") == expected


@pytest.mark.parametrize("name", ["int8.onnx", "int8.onnx.data"])
def test_a_kept_export_waits_for_an_orphan_and_is_made_again_if_it_decays(checkpoint_of, tmp_path, monkeypatch, name):
    out = tmp_path / "int8.onnx"
    monkeypatch.setattr(
        sys, "argv", ["-c", str(checkpoint_of("qwen3")), str(out), "--precision", "int8", "--no-verify"]
    )
    has_begun = threading.Event()

    def orphan():
        with FileLock(tmp_path / "writing"), bundle.staging(out):
            has_begun.set()
            time.sleep(1)

    threading.Thread(target=orphan).start()
    has_begun.wait()
    assert kept_command.main() == 0 and is_whole(out)
    monkeypatch.setattr("qwen_runtime.format.integrity.StoredWeights.look_right", lambda _: True)  # as in a large file
    flip_a_bit(tmp_path / name, 999)
    assert not is_whole(out)


def printed(capsys, *arguments):
    capsys.readouterr()
    assert info.main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_gguf_goes_from_its_id_to_an_answer_and_says_where_it_came_from(
    hub, checkpoint_of, tmp_path, monkeypatch, capsys
):
    def export_here(command):
        monkeypatch.setattr(sys, "argv", ["-c", *command[-2:], "--no-verify"])
        return kept_command.main()

    monkeypatch.setattr(exporting, "_run", export_here)
    file = write_gguf(tmp_path / "made", checkpoint_of("qwen3"), {"general.license": "mit"})
    commit = hub.publish("me/model", {"q/[a] b.gguf": file, "other.gguf": b"GGUF"})
    assert generate.main(["me/model:q/[a] b.gguf", *FLAGS]) == 0
    assert hub.downloads == ["q/[a] b.gguf"]
    origin = {"source": "me/model", "commit": commit, "file": "q/[a] b.gguf", "licence": "mit"}
    assert origin.items() <= printed(capsys, "me/model:q/[a] b.gguf")["origin"].items()
    assert printed(capsys, "--kept")["kept"][0]["id"] == f"me/model@{commit}:q/[a] b.gguf"


def test_a_kept_export_has_every_part_that_can_be_exported(seeing_source, tmp_path, capsys):
    source = add_mtp_head(shutil.copytree(seeing_source("qwen3_5"), tmp_path / "source"))
    assert kept_command._flags_for(str(source)) == (["--precision", "int8"], ["--images", "--mtp"])
    (source / "preprocessor_config.json").unlink()
    assert kept_command._flags_for(str(source))[1] == ["--mtp"]
    assert "the vision part is left out" in capsys.readouterr().err


def test_a_source_that_cannot_be_read_at_first_is_not_exported_with_other_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["-c", str(tmp_path / "absent"), str(tmp_path / "int8.onnx")])
    monkeypatch.setattr(kept_command, "export_onnx", pytest.fail)
    assert kept_command.main() == 1 and "no such file" in capsys.readouterr().err


def test_the_origin_names_the_source_and_the_adapter(hub, checkpoint_of, tmp_path):
    def publish(name, folder, card):
        return hub.publish(name, {path.name: path for path in folder.iterdir()} | {"README.md": card})

    base = publish(
        "me/base", checkpoint_of("qwen3"), b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: own\r\n---\r\nHi"
    )
    tuned = publish("me/tuned", make_adapter(tmp_path / "adapter", checkpoint_of("qwen3")), b"---\n: [\n---\n")
    origin = provenance(*locate(f"me/base@{base}", adapter="me/tuned"))
    assert [origin[key] for key in ("source", "commit", "licence")] == ["me/base", base, "own"]
    assert [origin[f"adapter_{key}"] for key in ("source", "commit", "licence")] == ["me/tuned", tuned, ""]
    assert [str(item.name) for item in inventory()] == ["me/base", "me/tuned"]


def test_what_ids_have_left_is_listed_and_removed(hub, int8, monkeypatch, capsys):
    assert printed(capsys, "--kept") == {"kept": []}
    exporter_is(monkeypatch, copying(int8))
    first, commit = hub.publish("me/export", files_of(int8)), hub.publish("me/source", CHECKPOINT)
    assert generate.main(["me/export", *FLAGS]) == generate.main(["me/source", *FLAGS]) == 0
    second = hub.publish("me/export", files_of(int8) | {"README.md": b""})  # it shares the first one's bytes
    expected, size = answer("me/export@main"), sum(path.stat().st_size for path in files_of(int8).values())
    assert {(each["id"], each["kind"], each["bytes"]) for each in printed(capsys, "--kept")["kept"]} == {
        (f"me/export@{first}:out.onnx", "downloaded export", size),
        (f"me/export@{second}:out.onnx", "downloaded export", size),
        (f"me/source@{commit}", "exported here", size),
        ("me/source", "other downloads", 2),
    }
    [kept] = [each["path"] for each in printed(capsys, "--kept")["kept"] if each["kind"] == "exported here"]
    with FileLock(f"{kept}/lock"):
        assert info.main(["--remove", "me/source"]) == 1
    assert [info.main(["--remove", given]) for given in ("me/other", "../..", "me/source@0000")] == [1, 1, 1]
    assert info.main(["--remove", f"me/export@{first[:7]}"]) == info.main(["--remove", "me/source"]) == 0
    assert "hf cache rm model/me/source" in capsys.readouterr().out
    hub.is_down = True
    assert answer("me/export") == expected and not os.path.exists(kept)
    assert len(printed(capsys, "--remove", "me/export")["removed"]) == 1
    assert [each["id"] for each in printed(capsys, "--kept")["kept"]] == ["me/source"]
