"""What a group of one can show: NCCL in CUDA graphs, and the way into the fused all-reduce."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import packmul as pm
from packmul.hardware import NAMED
from packmul.models.parallel import sharding
from packmul.ops.all_reduce import Endpoint, Limits, new_inbox
from packmul.runtime import compiler
from tests.models import tiny
from tests.parallel import training
from tests.parallel.cases import BF16, BLOCK_PLAN, Block, assert_rounding, build, with_gradients
from tests.parallel.launch import LOOPBACK
from tests.weight.samples import assert_product, randn, sample


@pytest.fixture
def alone(monkeypatch):
    """`alone(device)` makes the default group, until the test ends."""
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)

    def start(device):
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "target",
    [pytest.param("sim-sm90", marks=pytest.mark.sim), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_few_tokens_take_the_fused_all_reduce(target, alone, monkeypatch):
    def exchange(group, device, max_channels):
        limits = Limits(4, max_channels, 1)
        return Endpoint([new_inbox(1, limits, device)], 0, limits)

    alone(target.device)
    monkeypatch.setattr(sharding, "Exchange", exchange)
    s, bias = sample(32, 128), randn(32, seed=1).to(target.device)
    layer = pm.Linear(s.pack(target.device), bias)
    pm.parallelize(layer, plan={"": "row"}, fused_all_reduce=True)
    for tokens, trains, all_reduces in [(4, False, 0), (5, False, 1), (4, True, 1)]:
        x = randn(tokens, 128).to(target.device).requires_grad_(trains)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            assert_product(layer(x), x, s.values, bias)
        assert all_reduce.call_count == all_reduces


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_block_has_no_graph_break(alone, device):
    alone(torch.device(device))
    whole = Block(group_size=32).to(device, BF16)
    block = pm.parallelize(copy.deepcopy(whole), plan=BLOCK_PLAN)
    fast = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 3):
        x = randn(tokens, 48).to(device).requires_grad_()
        for pair in zip(with_gradients(fast, x), with_gradients(whole, x), strict=True):
            assert_rounding(*pair, steps=2)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@torch.no_grad()
def test_a_cuda_graph_holds_the_collectives(cuda, alone, architecture):
    alone(cuda)
    model = pm.quantize_model(build(architecture, BF16, num_hidden_layers=1).to(cuda), "int4")
    x, later = (randn(1, 3, 64, seed=seed).to(cuda) for seed in (0, 1))

    def run(x):
        return model.lm_head(model.model.layers[0].mlp(x))

    expected = run(later)
    pm.parallelize(model)
    run(x)  # NCCL connects in its first collective
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    x.copy_(later)
    graph.replay()
    torch.cuda.synchronize()
    del graph  # NCCL would wait for it when the group is destroyed
    assert_rounding(y, expected, steps=2)


def test_data_parallel_training_with_a_list_of_parameters_to_ignore(alone):
    alone(torch.device("cpu"))
    model = pm.quantize_model(build(), "int4")
    found, ddp = model.named_parameters(remove_duplicate=False), DistributedDataParallel
    packed = [name for name, values in found if isinstance(values, pm.Weight)]
    ddp._set_params_and_buffers_to_ignore_for_model(model, packed)
    ddp(model)(tiny.IDS, labels=tiny.IDS).loss.backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
def test_a_shard_takes_no_adapter(alone, target):
    peft = pytest.importorskip("peft")
    alone(torch.device("cpu"))
    model = pm.parallelize(pm.quantize_model(tiny.build(), "int4"))
    with pytest.raises(NotImplementedError, match="add adapters before parallelize"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=[target]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fsdp_and_ddp_on_a_device(alone, device):
    """FSDP moves a model that was loaded on the CPU, which packs its weights anew."""
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    alone(place)
    model, ids = training.build(dtype=BF16, head="int8"), training.BATCH.to(place)
    twin = copy.deepcopy(model).to(place)
    wanted = training.gradients(twin, ids, DistributedDataParallel(twin))
    training.shard(model, mesh=init_device_mesh(device, (1,)))
    for _ in range(2):
        for name, found in training.gradients(model, ids).items():
            assert (found - wanted[name]).norm() <= 0.02 * wanted[name].norm(), name


def test_experts_with_an_adapter_stay_whole(alone):
    peft = pytest.importorskip("peft")
    alone(torch.device("cpu"))
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(pm.quantize_model(build("mixtral"), "int4"), config)
    wanted = tiny.logits(model)
    with pytest.warns(UserWarning, match="every rank keeps all of each MoE"):
        pm.parallelize(model.get_base_model())
    torch.testing.assert_close(tiny.logits(model), wanted)


def test_warmup_compiles_what_shards_run(simulate, alone, monkeypatch, tmp_path):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path))
    alone(simulate(replace(NAMED["sm_90"], name="a card that has seen no shards")).device)
    layer = pm.parallelize(
        pm.Linear(pm.quantize(randn(32, 128, dtype=BF16), "int4")), plan={"": "row"}
    )
    pm.warmup(layer, max_tokens=1)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError):
        assert layer(randn(1, 128, dtype=BF16)).shape == (1, 32)
