"""Whole checkpoints from the formats' producers, through vLLM's model loader and compiler."""

import hashlib
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload

import packmul as pm
from packmul.integrations.vllm import linear, parameters
from tests.checkpoints.folders import edit_tensors, integers, normal
from tests.checkpoints.samples import DOWN, whole
from tests.integrations.vllm import engine, folders

TOKENS = integers(512, 12, dtype=torch.int64)
NAMES = """
    awq-gemm-4bit ct-fp8-block ct-fp8-dynamic ct-mxfp4a16 ct-nvfp4a16 ct-w3a16 ct-w4a16-asym
    ct-w4a16-sym ct-w8a16 ct-w8a8-int gptq-3bit gptq-4bit-actorder gptq-4bit-asym-v1
""".split()  # noqa: SIM905


def copy(name, parent):
    ignore = shutil.ignore_patterns("expected.*")  # vLLM would load that file too
    return shutil.copytree(whole(name), parent / name, ignore=ignore, copy_function=shutil.copyfile)


def in_order(folder):
    """Changes an act-order checkpoint so that one layer needs another graph."""
    edit_tensors(folder, {f"{DOWN}.g_idx": lambda g_idx: g_idx.sort().values})


def assert_logits(model, config, folder, counts=(12,)):
    reference = pm.load(folder, device="cpu")
    for count in counts:
        with torch.inference_mode():
            expected = reference(TOKENS[None, :count]).logits[0].float()
        found = engine.logits(model, config, TOKENS[:count])
        # With 8-bit activations, a small difference in x can change how it is rounded.
        share = 0.2 if "activations" in repr(reference) else 0.05
        torch.testing.assert_close(found, expected, rtol=0, atol=share * expected.std().item())


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_its_producers_weights_and_our_logits(name, tmp_path):
    folder = copy(name, tmp_path)
    config = pickle.loads(pickle.dumps(engine.configure(folder)))  # as a worker gets it
    model = engine.load(config)
    kernels = [engine.kernel_of(layer) for layer in engine.linear_layers(model)]
    assert [isinstance(kernel, linear.Kernel) for kernel in kernels] == [True] * 8

    matrices = load_file(whole(name) / "expected.safetensors")
    layers = {DOWN: DOWN, "model.layers.0.self_attn.q_proj": "model.layers.0.self_attn.qkv_proj"}
    for stored, merged in layers.items():
        expected = matrices[f"{stored}.weight"]
        found = model.get_submodule(merged)(torch.eye(expected.shape[1], dtype=expected.dtype))
        torch.testing.assert_close(found.T[: len(expected)], expected, rtol=0, atol=0)
    assert_logits(model, config, folder)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("name", ["awq-gemm-4bit", "gptq-4bit-actorder"])
def test_new_weights_keep_the_addresses(name, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder = copy(name, tmp_path)
    config = engine.configure(folder)
    model = engine.load(config)
    addresses = [part.data_ptr() for part in model.parameters() if part.numel()]
    edit_tensors(folder, {f"{DOWN}.scales": lambda scales: -2 * scales})
    update(model, config, folder)
    assert [part.data_ptr() for part in model.parameters() if part.numel()] == addresses
    assert_logits(model, config, folder)


def test_new_weights_that_need_another_graph_are_refused(tmp_path):
    folder = copy("gptq-4bit-actorder", tmp_path)
    config = engine.configure(folder)
    model = engine.load(config)
    in_order(folder)
    with pytest.raises(ValueError, match="restart the engine"):
        update(model, config, folder)


def update(model, config, folder):
    with set_current_vllm_config(config):
        reload.start_reload(model)
        model.load_weights(load_file(folder / "model.safetensors").items())
        reload.finish_reload(model, config.model_config, torch.device("cpu"))


@pytest.mark.parametrize("name", ["ct-fp8-block", "gptq-4bit-actorder"])
def test_dummy_weights(name, tmp_path):
    config = engine.configure(copy(name, tmp_path), load_format="dummy")
    assert engine.logits(engine.load(config), config, TOKENS).isfinite().all()


@pytest.mark.parametrize(
    ("family", "name", "sm"),
    [
        ("Qwen2Moe", "plain-fp8-static", 89),
        ("Qwen3", "int8-static", 80),
        ("Qwen3", "modelopt-nvfp4", 100),
    ],
)
def test_an_update_replaces_dummy_static_scales(family, name, sm, tmp_path):
    folder = folders.quantized(tmp_path, name, family)
    served = engine.Served(folder, sm=sm, load_format="dummy")
    served.config.load_config.load_format = "auto"
    served.update()
    assert served.logits().equal(engine.Served(tmp_path, sm=sm).logits())


def test_a_static_scale_that_was_not_loaded_is_refused(tmp_path):
    folder = folders.quantized(tmp_path, "plain-fp8-static", "Qwen3")
    edit_tensors(folder, {f"{DOWN}.input_scale": None})
    with pytest.raises(ValueError, match=r"activation_scale is -3\.4"):
        engine.Served(folder)


def test_a_head_that_vllm_quantizes_while_it_loads(tmp_path):
    targets = {"lm_head": {"weight": "int8_per_channel_static"}}
    folder = folders.quantized(tmp_path, "w4", "Qwen3")
    served = engine.Served(folder, quantization_config={"targets": targets})
    head, x = served.model.lm_head, normal(3, 256, dtype=torch.bfloat16)
    assert isinstance(engine.kernel_of(head), linear.Kernel)
    expected = pm.load(folder, device="cpu").lm_head(x)
    assert engine.error(head.quant_method.apply(head, x), expected) < 0.06
    served.update()
    assert engine.error(head.quant_method.apply(head, x), expected) < 0.06


def test_compiled_graphs_are_filed_by_their_layouts(tmp_path, monkeypatch):
    folder = copy("gptq-4bit-actorder", tmp_path)

    def start():
        monkeypatch.setattr(parameters, "_graph_constants", hashlib.sha256())  # as in a new process
        torch._dynamo.reset()
        options = {"mode": 3, "backend": "eager", "cudagraph_mode": 0, "compile_sizes": []}
        config = engine.configure(folder, options)
        model = engine.load(config)
        with compilation_counter.expect(num_graphs_seen=1):
            assert_logits(model, config, folder, counts=(12, 1, 5))
        return config.compilation_config.local_cache_dir

    first = start()
    assert start() == first
    in_order(folder)
    assert start() != first


@pytest.mark.parametrize(
    "name",
    [
        *("gptq-4", "w3-zeros", "int8-static", "fp8-tensor", "fp8-a16-tensor", "mxfp8"),
        *("plain-fp8-static", "plain-fp8-block", "modelopt-fp8", "modelopt-nvfp4-a16"),
    ],
)
def test_an_update_in_place_equals_a_new_start(name, tmp_path):
    served = engine.Served(folders.quantized(tmp_path, name, "Qwen3"))
    addresses, memory, before = served.addresses(), served.memory(), served.logits()
    assert memory < 1.005 * sum(p.nbytes for p in served.model.parameters())
    folders.quantized(tmp_path, name, "Qwen3", seed=1)
    served.update()
    assert (served.addresses(), served.memory()) == (addresses, memory)
    assert served.logits().equal(engine.Served(tmp_path).logits())
    assert not served.logits().equal(before)
