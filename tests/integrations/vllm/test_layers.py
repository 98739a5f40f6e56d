"""vLLM's layers, parameters and weight loaders, with our kernels."""

import inspect
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.utils.torch_utils import set_default_torch_dtype

import packmul as pm
from packmul.integrations.vllm.parameters import Home
from packmul.ops import cpu
from tests import simulated
from tests.checkpoints.folders import normal
from tests.integrations.vllm import engine
from tests.integrations.vllm.schemes import BLOCK_SCALED, SCHEMES, gptq
from tests.kernels.test_eight_bits import block_fp8
from tests.weight.test_blocks import by_row

K = 256
SHAPES = {"q_proj": (512, K), "k_proj": (256, K), "v_proj": (256, K), "o_proj": (128, K)}
QKV = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}


class Checkpoint:
    def __init__(self, scheme, folder, sm=90):
        self.tensors, self.folder, self.sm = scheme.write(folder, SHAPES), folder, sm
        self.config = engine.configure(folder)
        self.config.quant_config.packed_modules_mapping = {"qkv_proj": [*QKV]}

    def weights(self, activations="auto", scale="auto"):
        weights = pm.load_weights(self.folder, activations=activations, activation_scale=scale)
        return {name: weights[f"{name}.weight"] for name in SHAPES}

    def qkv(self, *place):
        options = {"bias": True, "prefix": "qkv_proj"}
        return self.layer(QKVParallelLinear, (K, 128, 4, 2), options, QKV, *place)

    def o(self, *place):
        options = {"bias": False, "prefix": "o_proj", "reduce_results": False}
        return self.layer(RowParallelLinear, (K, 128), options, {"o_proj": None}, *place)

    def layer(self, kind, sizes, options, shards, rank=0, ranks=1):
        with (
            set_current_vllm_config(self.config),
            set_default_torch_dtype(torch.bfloat16),
            engine.choosing_for(self.sm),
            engine.as_rank(rank, ranks),
        ):
            layer = kind(*sizes, quant_config=self.config.quant_config, **options)
            for key, tensor in self.tensors.items():
                projection, name = key.split(".")
                # vLLM's own GPTQ method has no g_idx.
                if projection in shards and (name != "g_idx" or hasattr(layer, name)):
                    parameter, shard = getattr(layer, name), shards[projection]
                    parameter.weight_loader(parameter, tensor, *[shard] * (shard is not None))
            if layer.bias is not None:
                layer.bias.data.copy_(normal(len(layer.bias)))
            layer.quant_method.process_weights_after_loading(layer)
        return layer


def assert_multiplies(layer, weights):
    """As `weights` do when they are joined. The CPU may round the product before it adds a bias."""
    x = normal(2, 3, weights[0].shape[1], dtype=torch.bfloat16)
    product = torch.cat([pm.linear(x, w, out_dtype=torch.float32) for w in weights], -1)
    expected = product if layer.bias is None else product + layer.bias.data
    with torch.inference_mode():
        y, _ = layer(x)
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    assert ((y - expected).abs() <= 2**-8 * (product.abs() + expected.abs()) + 1e-4).all()


@pytest.mark.parametrize("name", SCHEMES)
def test_merged_layers_and_the_shards_of_two_ranks(name, tmp_path):
    checkpoint = Checkpoint(SCHEMES[name], tmp_path)
    *qkv, o = checkpoint.weights(None if name in BLOCK_SCALED else "auto").values()
    layer = checkpoint.qkv()
    assert type(engine.kernel_of(layer)).__name__ == f"Packmul{SCHEMES[name].kernel}Kernel"
    assert_multiplies(layer, qkv)
    for rank in range(2):
        halves = [w[rank * len(w) // 2 : (rank + 1) * len(w) // 2] for w in qkv]
        assert_multiplies(checkpoint.qkv(rank, 2), halves)
        assert_multiplies(checkpoint.o(rank, 2), [o[:, rank * K // 2 : (rank + 1) * K // 2]])


@pytest.mark.parametrize("name", BLOCK_SCALED)
def test_blackwell_rounds_x_to_the_block_scaled_format(name, tmp_path):
    checkpoint = Checkpoint(SCHEMES[name], tmp_path, sm=100)
    # vLLM rounds an MXFP4 scale up, as we do unless a checkpoint brings its producer's rule.
    *qkv, _ = checkpoint.weights(*("mxfp4", "group") * (name == "mxfp4")).values()
    assert f"{name.rpartition('-')[2]} activations" in repr(qkv[0])
    assert_multiplies(checkpoint.qkv(), qkv)


@pytest.mark.parametrize("name", ["fp8-static", "fp8-block"])
def test_an_a100_runs_fp8_weights_with_16_bit_activations(name, tmp_path):
    checkpoint = Checkpoint(SCHEMES[name], tmp_path, sm=80)
    assert_multiplies(checkpoint.o(), [checkpoint.weights(None)["o_proj"]])


@pytest.mark.parametrize("name", ["awq", "gptq-3-zeros-order", "w4-fp8", "fp8-static", "nvfp4"])
def test_the_gpu_kernels_are_ready_after_loading(name, tmp_path, simulate, monkeypatch):
    checkpoint = Checkpoint(SCHEMES[name], tmp_path)
    dense = checkpoint.weights(None)["o_proj"].dequantize(torch.float32)[:, K // 2 :]
    gpu, is_real = simulate("sm_90").gpu, simulated._is_real
    monkeypatch.setattr(simulated, "_is_real", lambda t: is_real(t) or hasattr(t, "weight_loader"))
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path / "kernels"))
    layer = checkpoint.o(1, 2)
    codes = getattr(layer, engine.kernel_of(layer).codes_name)
    simulated._packed[codes] = codes._version  # the simulator knows packed storage only in a Weight
    monkeypatch.setattr("packmul.runtime.compiler._compile", pytest.fail)
    y, _ = layer(torch.eye(K // 2, dtype=torch.bfloat16)[::11])
    assert gpu.launches
    torch.testing.assert_close(y.float(), dense.T[::11], rtol=2**-6, atol=0)


@pytest.mark.parametrize("name", ["gptq-4", "gptq-4-order", "awq", "w4", "fp8-a16", "nvfp4"])
def test_one_copy_stays_in_plain_parameters(name, tmp_path):
    checkpoint = Checkpoint(SCHEMES[name], tmp_path)
    layer, w = checkpoint.o(), checkpoint.weights(None)["o_proj"]
    state = layer.state_dict().values()
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in state}
    assert all(type(tensor) is torch.Tensor for tensor in state)
    assert w.nbytes <= sum(storages.values()) <= 1.03 * w.nbytes + 4 * K  # and a g_idx
    for parameter in layer.parameters():  # as offloading does
        parameter.data = parameter.data.clone()
    assert_multiplies(layer, [w])


def test_projections_that_are_merged_on_disk(tmp_path):
    checkpoint = Checkpoint(SCHEMES["gptq-3-zeros-order"], tmp_path)
    options, shards = {"bias": False, "prefix": "q_proj"}, {"q_proj": None}
    layer = checkpoint.layer(MergedColumnParallelLinear, (K, [256, 256]), options, shards, 1, 2)
    w = checkpoint.weights()["q_proj"]
    assert_multiplies(layer, [w[128:256], w[384:]])


def test_merged_projections_need_one_order(tmp_path):
    checkpoint = Checkpoint(SCHEMES["gptq-4-order"], tmp_path)
    checkpoint.tensors["k_proj.g_idx"] = checkpoint.tensors["k_proj.g_idx"].flip(0)
    with pytest.raises(ValueError, match="qkv_proj differ in their g_idx"):
        checkpoint.qkv()


def test_an_old_checkpoint_has_no_g_idx(tmp_path):
    checkpoint = Checkpoint(SCHEMES["gptq-2"], tmp_path)
    del checkpoint.tensors["o_proj.g_idx"]
    assert_multiplies(checkpoint.o(1, 2), [checkpoint.weights()["o_proj"][:, K // 2 :]])


def test_dynamic_rules(tmp_path):
    usual, special = gptq("Gptq", 4), gptq("Gptq", 2, 32, sym=False)
    rules = {"+:o_proj": {"bits": 2, "group_size": 32, "sym": False}}
    scheme = usual._replace(
        settings=usual.settings | {"dynamic": rules},
        tensors=lambda n, *rest: (special if n == 128 else usual).tensors(n, *rest),
    )
    checkpoint = Checkpoint(scheme, tmp_path)
    *qkv, o = checkpoint.weights().values()
    assert_multiplies(checkpoint.qkv(), qkv)
    assert_multiplies(checkpoint.o(), [o])


def test_batch_invariance_reaches_the_kernel(tmp_path, monkeypatch):
    checkpoint = Checkpoint(SCHEMES["fp8-a16"], tmp_path)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = checkpoint.o()
    with mock.patch.object(cpu, "linear", wraps=cpu.linear) as run:
        layer(normal(1, K, dtype=torch.bfloat16))
    assert inspect.signature(cpu.linear).bind(*run.call_args.args).arguments["batch_invariant"]


def test_x_is_checked(tmp_path, simulate):
    checkpoint = Checkpoint(SCHEMES["w4"], tmp_path)
    simulate("sm_90")
    layer = checkpoint.o()
    with pytest.raises(TypeError, match=r"x\.dtype is torch\.float32"):
        layer(normal(1, K))
    with pytest.raises(ValueError, match=r"x has shape \[2, 128\]"):
        layer(normal(2, K // 2, dtype=torch.bfloat16))


def test_block_fp8_and_placeholders_update_each_other(simulate):
    simulate("sm_90")
    real = block_fp8(256, 256, device="cpu")[0]
    blank = torch.empty_like(real)
    for old, new in (blank, real), (real, blank):
        layer, home = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), Home("weight")
        home.store(layer, old)
        home.store(layer, new)
        assert home.weight(layer, new.dtype).dequantize().equal(new.dequantize())
    with pytest.raises(ValueError, match="restart the engine"):
        home.store(layer, by_row(256, 256, "cpu"))
