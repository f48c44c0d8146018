"""What users do with a model on a GPU, and what happens when the GPU is wrong."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest

from checkpoints import edit_tensors, export, make_checkpoint, some_ids
from devices import DEVICE
from qwen_runtime import InputError, Model, QwenOnnxError
from qwen_runtime.cli import bench, generate
from qwen_runtime.engine.draft_plan import Planner
from qwen_runtime.runners.gpu.providers import PROVIDERS
from qwen_runtime.runners.gpu.session import Step
from qwen_runtime.runners.gpu.store import GpuStore
from scripted import engine_of, finish, start
from servers import in_process
from trained import make_trained_checkpoint

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 12}
webgpu_only = pytest.mark.skipif(DEVICE != "webgpu", reason="it is about WebGPU")


@pytest.fixture(params=["qwen3", "qwen3_5"])
def path(request, export_of):
    return export_of(request.param)


def assert_greedy(path, prompt, answer):
    """Each token is the CPU's best, or ties with it within the rounding of 16 bits."""
    logits = Model(path).logits(prompt + answer[:-1])[-len(answer) :, :263]
    assert (logits.max(1) - logits[range(len(answer)), answer]).max() < 0.01


def test_a_batch_of_any_size_and_its_next_turns(path):
    model, prompts = Model(path, device=DEVICE), [some_ids(length, length) for length in (1, 40, 70, 9, 520)]
    requests = [start(model, prompt, **GREEDY | {"max_new_tokens": 4 + 3 * n}) for n, prompt in enumerate(prompts)]
    for prompt, answer in zip(prompts, finish(model, *requests), strict=True):
        assert_greedy(path, prompt, answer)
        again = model.generate(turn := prompt + answer + [7, 8], **GREEDY)
        assert again.cached_tokens >= len(prompt)
        assert_greedy(path, turn, again.token_ids)
    captured = engine_of(model).runner.session._captured
    assert {rows for rows, _ in captured} <= {1, 2, 4, 8} and len(captured) > 2


def test_drafts_constraints_and_no_capture(path, monkeypatch):
    monkeypatch.setattr(Planner, "length", lambda *_: 3)
    model, prompt = Model(path, device=DEVICE, draft=path, cuda_graph=False), some_ids(20)
    result = model.generate(prompt, **GREEDY)
    assert result.accepted_tokens > 3 and not engine_of(model).runner.session._captured
    assert_greedy(path, prompt, result.token_ids)
    assert json.loads(model.generate("hi", json_schema={"enum": ["yes", "no"]}).text) in ("yes", "no")


def test_a_greedy_token_copies_under_2_kb_to_the_host(tiny, monkeypatch):
    model, copied, numpy = Model(tiny, device=DEVICE), [], onnxruntime.OrtValue.numpy
    monkeypatch.setattr(onnxruntime.OrtValue, "numpy", lambda value: copied.append(array := numpy(value)) or array)
    model.generate([1, 2], speculate=False, **GREEDY)
    assert [array.nbytes for array in copied] == [516] * 12


@webgpu_only
def test_the_cache_takes_half_of_what_is_free(tiny, monkeypatch):
    free = tiny.with_name("out.onnx.data").stat().st_size // 4  # little beside the weights
    monkeypatch.setitem(PROVIDERS, DEVICE, PROVIDERS[DEVICE]._replace(free_bytes=lambda: free))
    assert 0.3 * free < engine_of(Model(tiny, device=DEVICE)).runner.store.size <= free / 2


def test_the_commands_and_the_server(tiny, capsys):
    assert generate.main([str(tiny), "--device", DEVICE, "--prompt", "hi", "--max-new-tokens", "3"]) == 0
    assert "gpu kernels" in capsys.readouterr().err
    assert bench.main([str(tiny), "--device", DEVICE, "--depths", "8", "--new-tokens", "2", "--runs", "1"]) == 0
    assert "PagedAttention" in capsys.readouterr().out
    with in_process(tiny, device=DEVICE) as server:
        answer = server.client.completions.create(model="out", prompt=[1, 2], max_tokens=3, temperature=0)
    assert answer.usage.completion_tokens == 3


def test_models_come_and_go_on_several_threads(tiny):
    def answer(_):
        model = Model(tiny, device=DEVICE, context=64)
        tokens = model.generate([1, 2], **GREEDY).token_ids
        del model
        gc.collect()
        return tokens

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(answer, range(6))
    assert others == [first] * 5


def test_an_overflow_of_16_bits_is_never_an_answer(checkpoint, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e6
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 1e6

    edit_tensors(checkpoint, enlarge)
    with pytest.raises(QwenOnnxError, match="gives wrong results for this model"):
        Model(export(checkpoint, tmp_path / "out.onnx", "--no-verify"), device=DEVICE)


def test_a_stream_beyond_16_bits_is_no_trouble(checkpoint, tmp_path):
    edit_tensors(checkpoint, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e6) is None)
    path = export(checkpoint, tmp_path / "out.onnx", "--no-verify")
    assert_greedy(path, [1, 2], Model(path, device=DEVICE).generate([1, 2], **GREEDY).token_ids)


def test_a_page_that_is_not_copied_is_caught_at_load(tiny, monkeypatch):
    monkeypatch.setattr(GpuStore, "copy", lambda *_: None)
    with pytest.raises(QwenOnnxError, match=rf"\({DEVICE}\) gives wrong results for this model: on shared pages"):
        Model(tiny, device=DEVICE)


def test_inputs_that_go_stale_are_caught_at_load(path, monkeypatch):
    run, first = Step.run, {}
    monkeypatch.setattr(Step, "run", lambda step, feeds: run(step, first.setdefault(step, feeds)))
    with pytest.raises(QwenOnnxError, match="on a decode"):
        Model(path, device=DEVICE)


@webgpu_only
def test_the_providers_own_fault_is_caught_if_it_is_not_avoided(tmp_path, monkeypatch):
    path = export(make_checkpoint(tmp_path / "source", head_dim=64), tmp_path / "out.onnx", "--no-verify")
    monkeypatch.setitem(PROVIDERS, DEVICE, PROVIDERS[DEVICE]._replace(page_tokens=16, longest_span=999))
    with pytest.raises(QwenOnnxError, match="on a long prompt"):
        Model(path, device=DEVICE)


@webgpu_only
def test_replayed_experts_are_caught_too(tmp_path, monkeypatch):
    path = export(make_trained_checkpoint(tmp_path / "source", "qwen2_moe"), tmp_path / "out.onnx", "--no-verify")
    monkeypatch.setitem(PROVIDERS, DEVICE, PROVIDERS[DEVICE]._replace(captures_experts=True))
    with pytest.raises(QwenOnnxError, match="gives wrong results"):
        Model(path, device=DEVICE)


@webgpu_only
def test_a_node_on_the_cpu_is_refused_by_name(tiny, monkeypatch):
    monkeypatch.setattr("qwen_runtime.format.gpu.HOST_NODES", ())
    with pytest.raises(QwenOnnxError, match="has no kernel for Cast, Concat"):
        Model(tiny, device=DEVICE)


@webgpu_only
def test_bf16_is_refused_by_name(export_of):
    with pytest.raises(InputError, match="WebGPU has no bf16"):
        Model(export_of("qwen3", "--device", "cuda"), device=DEVICE)


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA runs a file's own 16-bit graph")
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_files_for_cuda_run_on_both_runners(export_of, precision):
    path, expected = export_of("qwen3", "--device", "cuda", "--precision", precision), Model(export_of("qwen3"))
    for kernels in ("gpu", "stock"):
        model = Model(path, kernels=kernels)
        answer = model.generate([1, 2], logprobs=0, **GREEDY)
        assert sum(answer.logprobs) == pytest.approx(expected.score([1, 2], [answer.token_ids])[0], rel=0.02)
