"""The memory that our layers would take on a GPU, beside that of the checkpoint's own tensors."""

import gc
from unittest import mock

import pytest
import torch
from vllm.model_executor.model_loader import dummy_loader

from benchmarks.serving import models
from packmul.integrations.vllm import experts, linear, slabs
from tests.integrations.vllm import engine, folders
from tests.integrations.vllm.allocator import Allocator

SCALE = 16
"""The benchmark's models are a quarter as wide here, so their layers have a 16th of the bytes."""

NARROW = {
    "llama": {"hidden_size": 1024, "intermediate_size": 3584, "num_key_value_heads": 2},
    "qwen": {"hidden_size": 1024, "num_experts": 8},
}


@pytest.fixture(autouse=True)
def _on_an_h100(simulate, monkeypatch):
    simulate("sm_90")
    for module in (linear, experts):
        monkeypatch.setattr(module, "warmup", lambda *_, **__: None)
        monkeypatch.setattr(module, "_warm", set())


def randomize(tensor, name=""):
    """A CPU is slow to draw FP8 codes, and only the scales matter."""
    return tensor.data.zero_() if tensor.itemsize == 1 else models.randomize(tensor, name)


def arrangements(model):
    mlp = model.model.layers[0].mlp
    if stacks := engine.experts_of(mlp):
        homes = stacks[0].quant_method.experts._homes
    else:
        homes = [engine.kernel_of(layer).projection.home for layer in engine.linear_layers(mlp)]
    return [home.cell.layout.arrangement for home in homes]


@pytest.mark.parametrize("model", ["llama-fp8", "llama-int4", "qwen-fp8"])
def test_the_benchmarks_models_take_at_most_two_percent_more(model, tmp_path, monkeypatch):
    family, allocator, sizes = model.partition("-")[0], Allocator(SCALE), []
    narrow = models.FAMILIES[family] | NARROW[family] | {"num_attention_heads": 8}
    monkeypatch.setitem(models.FAMILIES, family, narrow)
    monkeypatch.setattr(models, "SMALL_VOCABULARY", 1024)
    monkeypatch.setattr(dummy_loader, "initialize_single_dummy_weight", randomize)
    monkeypatch.setattr(slabs, "SLAB_BYTES", slabs.SLAB_BYTES // SCALE)
    models.write_config(model, tmp_path, layers=3)

    def empty_cache():
        allocator.empty_cache()
        sizes.append((allocator.allocated(), allocator.reserved()))

    with mock.patch.object(torch.accelerator, "empty_cache", empty_cache), allocator:
        short = {"max_position_embeddings": 16}
        served = engine.Served(tmp_path, load_format="dummy", hf_overrides=short)
    gc.collect()
    empty_cache()
    # vLLM first empties the cache when the checkpoint's tensors have loaded.
    for stock, ours in zip(sizes[0], sizes[-1], strict=True):
        assert ours <= 1.02 * stock
    assert sizes[-1][0] == pytest.approx(served.memory() * SCALE / 2**20, rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
@pytest.mark.parametrize("name", ["fp8-block", "plain-fp8-block"])
def test_block_fp8_stores_each_scale_once(name, family, ranks, tmp_path):
    served = engine.Served(folders.quantized(tmp_path, name, family), ranks - 1, ranks)
    assert arrangements(served.model) == ["blocks", "blocks"]


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_an_update_of_a_slab_equals_a_new_start(mode, tmp_path, monkeypatch):
    def packed(served):
        mlp = served.model.model.layers[0].mlp
        return [layer.weight.data for layer in engine.linear_layers(mlp)]

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    served = engine.Served(folders.quantized(tmp_path, "fp8-block"))
    addresses, (first, second) = served.addresses(), packed(served)
    assert 0 <= second.data_ptr() - first.data_ptr() - first.nbytes < 512
    for parameter in served.model.parameters():  # as after a sleep at level 2
        parameter.untyped_storage().fill_(255)
    folders.quantized(tmp_path, "fp8-block", seed=1)
    served.update()
    assert served.addresses() == addresses
    assert all(map(torch.equal, packed(served), packed(engine.Served(tmp_path))))


def test_weights_that_may_be_offloaded_stay_apart(tmp_path):
    folder = folders.quantized(tmp_path, "gptq-2")  # which vLLM has no kernel for
    with mock.patch.object(slabs, "_move", wraps=slabs._move) as move:
        engine.Served(folder, cpu_offload_gb=1)
        assert move.call_count == 0
        engine.Served(folder)
        assert move.call_count == 2


def test_the_pool_of_sleep_mode_never_holds_a_weight_twice(tmp_path, monkeypatch):
    allows = "vllm.platforms.interface.Platform.is_cumem_allocator_available"
    monkeypatch.setattr(allows, lambda *_: True)
    with mock.patch.object(slabs, "_move") as move:
        engine.Served(folders.quantized(tmp_path, "w4"), enable_cumem_allocator=True)
    assert move.call_count == 0
