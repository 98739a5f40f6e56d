"""The real engine on a GPU, with its compiler and CUDA graphs. It needs vLLM to be installed."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from urllib.request import Request, urlopen

import pytest
import torch

import packmul as pm
from tests.checkpoints.samples import whole
from tests.integrations.vllm import folders, scenes

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

PRODUCERS = """
    awq-gemm-4bit ct-fp8-block ct-fp8-dynamic ct-mxfp4a16 ct-nvfp4a16 ct-w3a16 ct-w4a16-asym
    ct-w4a16-sym ct-w8a16 ct-w8a8-int modelopt-nvfp4
""".split()  # noqa: SIM905
EXPERTS = ["gptq-4", "awq", "w4", "plain-fp8-block", "nvfp4-a16", "modelopt-nvfp4"]
ONE_CALL = "runs gate_up_proj and down_proj as one call"
# vLLM asserts that sleep frees memory on the whole GPU, where other tests may be taking some.
SLEEPS = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 8 << 30}


@pytest.fixture
def play(pytestconfig):
    def play(scene, folder, *arguments, kernels="packmul-all", **options):
        caches = pytestconfig.rootpath / ".pytest_cache" / "vllm"
        return scenes.play(scene, folder, kernels, caches, *arguments, **options)

    return play


def assert_agree(found, expected, rounds_x=False):
    """A near tie may send a token to another expert, so the very worst do not count."""
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    errors = (found - expected).abs() / expected[:, : -scenes.NEW_TOKENS].std()
    print(f"errors: mean {errors.mean():.4f}, largest {errors.max():.4f}")
    share = 0.08 if rounds_x else 0.02
    for part in (errors, errors[:, -scenes.NEW_TOKENS :], errors[-1]):  # all, decoded, and alone
        assert part.mean() < share
    assert errors.quantile(0.97) < 3 * share


def assert_as_stock(play, folder, lines, *adapter, **options):
    (sequences, found), log = play(scenes.generate, folder, *adapter, **options)
    assert all(line in log for line in lines)
    assert "leaves layers to vLLM" not in log
    options |= {"kernels": "stock", "enforce_eager": True}
    expected, stock_log = play(scenes.score, folder, sequences, *adapter, **options)
    assert "Packmul" not in stock_log
    rounds_x = re.search(r"serves .* activations|activations as float8", log + stock_log)
    assert_agree(found, expected, bool(rounds_x))


@torch.inference_mode()
def assert_as_ours(result, model):
    tokens = torch.tensor(result[0])
    values = model(tokens[:, :-1]).logits.float().log_softmax(-1)
    assert_agree(result[1], values.gather(2, tokens[:, 1:, None])[..., 0])


def copy(name, parent):
    ignore = shutil.ignore_patterns("expected.*")  # vLLM would load that file too
    return shutil.copytree(whole(name), parent / name, ignore=ignore, copy_function=shutil.copyfile)


def test_sleep_and_updates(tmp_path, play):
    folder, newer = (folders.quantized(tmp_path / f"{i}", "w4", "Qwen2Moe", i) for i in range(2))
    (before, after, updated), _ = play(scenes.sleep_and_update, folder, folder, newer, **SLEEPS)
    assert before == after != updated
    assert_as_ours(updated, pm.load(newer, device="cpu"))


def test_gpt_oss_is_quantized_while_it_loads_and_in_an_update(tmp_path, play):
    no_ties = {"num_local_experts": 4, "num_experts_per_tok": 4}
    folder = folders.dense(tmp_path / "0", "GptOss", **no_ties)
    newer = folders.dense(tmp_path / "1", "GptOss", **no_ties, initializer_range=0.05)
    first, second = (pm.load(each, "cpu", format="int4") for each in (folder, newer))
    options = SLEEPS | {"quantization": "packmul"}
    (before, _, updated), log = play(scenes.sleep_and_update, folder, folder, newer, **options)
    assert "PackmulExperts serves int4" in log
    assert_as_ours(before, first)
    assert_as_ours(updated, second)


def test_lora(tmp_path, play):
    folder, adapter = folders.quantized(tmp_path / "m", "w4"), scenes.write_adapter(tmp_path / "a")
    assert_as_stock(play, folder, ["PackmulIntKernel serves"], adapter, enable_lora=True)


def test_gpt_oss(tmp_path, play):
    assert_as_stock(play, folders.gpt_oss(tmp_path / "m"), ["PackmulExperts serves mxfp4"])


@pytest.mark.parametrize("name", EXPERTS)
def test_experts(name, tmp_path, play):
    folder = folders.quantized(tmp_path / "m", name, "Qwen2Moe")
    assert_as_stock(play, folder, ["PackmulExperts serves", "Kernel serves", ONE_CALL])


def test_the_server_quantizes_a_dense_model_and_answers(tmp_path, pytestconfig):
    folder = folders.dense(tmp_path / "m", "Qwen3Moe")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = (
        "import pathlib, benchmarks.serving.engine as e;"
        f"e.prepare('stock', pathlib.Path({str(pytestconfig.rootpath / '.pytest_cache/vllm')!r}));"
        "from vllm.entrypoints.cli.main import main; main()"
    )
    options = f"""--quantization packmul --host 127.0.0.1 --port {port} --skip-tokenizer-init
        --max-model-len 32 --max-num-batched-tokens 256 --max-num-seqs 16
        --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.01 --cudagraph-capture-sizes 1 16
        --kernel-config.enable_jit_warmup false"""
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-c", script, "serve", folder, *options.split()],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 400
        while "Application startup complete" not in (log := (tmp_path / "log").read_text()):
            assert server.poll() is None, log
            assert time.monotonic() < deadline, log
            time.sleep(0.5)
        body = {"prompt": scenes.PROMPTS[0], "max_tokens": 1, "temperature": 0}
        request = Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body | {"return_token_ids": True}).encode(),
            {"Content-Type": "application/json"},
        )
        (token,) = json.load(urlopen(request, timeout=120))["choices"][0]["token_ids"]
    finally:
        print((tmp_path / "log").read_text()[-6000:])
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
    assert "PackmulExperts serves int4" in log
    logits = pm.load(folder, "cpu", format="int4")(torch.tensor(scenes.PROMPTS[:1])).logits[0, -1]
    assert logits[token] > logits.max() - 0.05 * logits.std()


def test_our_own_format(tmp_path, play):
    model = pm.load(folders.dense(tmp_path / "dense", "Qwen2Moe"), "cpu", format="nf4")
    pm.save(model, tmp_path / "m")
    result, log = play(scenes.generate, tmp_path / "m", kernels="stock")  # it needs no switch
    assert "PackmulExperts serves nf4" in log
    assert_as_ours(result, model)


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_producers_checkpoints(name, tmp_path, play):
    lines = ["Kernel serves", "with swiglu fused", ONE_CALL]
    assert_as_stock(play, copy(name, tmp_path), lines)


@pytest.mark.parametrize("name", ["gptq-3bit", "gptq-4bit-actorder", "gptq-4bit-asym-v1"])
def test_gptq_that_stock_refuses(name, tmp_path, play):
    result, log = play(scenes.generate, copy(name, tmp_path))
    assert "PackmulGptqKernel serves" in log
    assert_as_ours(result, pm.load(tmp_path / name, device="cpu"))


def test_modelopt_fp8(tmp_path, play):
    folder = folders.quantized(tmp_path / "m", "modelopt-fp8", "Qwen3")
    assert_as_stock(play, folder, ["PackmulFp8Kernel serves", ONE_CALL])
