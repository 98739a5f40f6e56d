"""`warmup` and `tune`."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.hardware import NAMED
from packmul.kernels import Config
from packmul.models import sites
from packmul.runtime import compiler
from packmul.tuning import trials
from packmul.tuning import tune as tuning
from packmul.tuning.timer import Timer, Timing
from tests.block_scaled import Operand
from tests.experts import Experts
from tests.reference import assert_close, normal, random_codes

DTYPE = torch.bfloat16


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path))
    return tmp_path


def gated_sum(acc, residual):
    y = pm.swiglu(acc) + residual
    return y, y.sum(-1)


def by_token(acc, gain):
    return acc * gain[:, None]


def test_nothing_compiles_after_warmup(simulate, empty_cache):
    simulate(replace(NAMED["sm_90"], name="a card that no other test has planned for"))
    w = random_codes(64, 256, DTYPE).pack("cpu")
    model = torch.nn.Sequential(pm.Linear(w, torch.ones(64)), pm.Linear(w[:24, :64]))
    pm.warmup(model, max_tokens=12)
    pm.warmup(w, 2, epilogue=gated_sum, operands=(torch.ones(5, 32),))
    pm.warmup(w, 2, epilogue=by_token, operands=(torch.ones(5),))
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError), torch.no_grad():
        for m in (1, 8, 12):
            assert model(normal(m, 256, dtype=DTYPE)).shape == (m, 24)
        x, residual = normal(2, 256, dtype=DTYPE), torch.ones(2, 32)
        assert pm.linear(x, w, epilogue=gated_sum, operands=(residual,))[1].shape == (2,)
        for m in (1, 2):
            assert pm.linear(x[:m], w, epilogue=by_token, operands=(torch.ones(m),)).shape == (
                m,
                64,
            )
    assert not (empty_cache / "tuning").exists()


def small_layer(device, **options):
    gate_up, down = Experts(3, 64, 128, size=1 / 8), Experts(3, 128, 32)
    weights = gate_up.pack(device, **options), down.pack(device, **options)
    return pm.MoE(*weights, gate_up.bias.to(device), top_k=2)


@pytest.mark.parametrize("rounds", [False, True])
def test_nothing_compiles_for_experts_after_warmup(simulate, empty_cache, rounds):
    simulate(replace(NAMED["sm_90"], name=f"a card that has seen no experts, {rounds}"))
    layer, x = small_layer("cpu", activations="int8"), normal(2, 128, dtype=DTYPE)
    layer.round_products = rounds
    pm.warmup(layer, max_tokens=2)
    pm.warmup(layer.down, max_tokens=2)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError), torch.no_grad():
        for weights in torch.ones(2, 2), torch.ones(2, 2, dtype=DTYPE):
            assert layer(x, torch.tensor([[0, 1], [2, 1]]), weights).shape == (2, 128)
        assert pm.grouped_linear(x[:, :32], layer.down, torch.tensor([1, 1, 2])).shape == (2, 128)
    layer.top_k = None
    with pytest.raises(ValueError, match="top_k is None"):
        pm.warmup(layer)


@pytest.mark.filterwarnings("error:.*is wrong")
def test_block_scaled_weights_warm_up_and_tune(simulate, empty_cache, scripted_timer):
    simulate(replace(NAMED["sm_120"], name="a card that has seen no NVFP4"))
    w = Operand("nvfp4", 64, 256).as_weight("cpu")
    pm.warmup(w, max_tokens=1)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError):
        assert pm.linear(normal(1, 256, dtype=DTYPE), w).shape == (1, 64)
    (result,) = pm.tune(w, [1])
    assert result.config.startswith("mma_scaled ")


def test_warmup_knows_the_route_of_act_order(simulate, monkeypatch):
    simulate("sm_90")
    weights = Experts(2, 32, 256, ordered=True).pack("cpu"), Experts(2, 256, 16).pack("cpu")
    layer, asked, plan = pm.MoE(*weights, top_k=1), [], pm.planner.plan
    monkeypatch.setattr(pm.planner, "plan", lambda r, c: asked.append(r.bucketed()) or plan(r, c))
    layer(normal(1, 256, dtype=DTYPE), torch.tensor([[1]]), torch.ones(1, 1))
    found = sites.find_sites(layer, None, None, (), False)
    assert asked == [sites.needs(site, 1).request for site in found]


def test_warmup_covers_every_token_count(simulate):
    simulate("sm_90")
    layer = small_layer("cpu")
    for site in sites.find_sites(
        torch.nn.Sequential(layer, pm.Linear(layer.down[0])), *[None] * 2, (), False
    ):
        each, ends = [sites.needs(site, m) for m in range(1, 701)], [*sites.all_needs(site, 700)]
        assert {needs.request for needs in each} == {needs.request for needs in ends}
        assert {k for needs in each for k in needs.kernels} == {k for n in ends for k in n.kernels}


def test_the_cpu_has_nothing_to_warm_up_or_tune(empty_cache):
    w = random_codes(16, 128, DTYPE).pack("cpu")
    pm.warmup(w)
    with pytest.raises(ValueError, match="not on a GPU"):
        pm.tune(w, [1])
    assert not list(empty_cache.iterdir())


@pytest.fixture
def scripted_timer(monkeypatch):
    """Three contenders, of which each later one is timed faster."""
    timer = mock.Mock()
    timer.time.side_effect = [Timing(seconds, seconds) for seconds in (3.0, 2.0, 1.0)]
    monkeypatch.setattr(tuning, "Timer", lambda device: timer)
    monkeypatch.setattr(trials, "cold_copies", lambda nbytes, device: 1)
    monkeypatch.setattr(tuning, "_CONTENDERS", 3)


def test_the_winner_replaces_a_call_already_made(simulate, empty_cache, scripted_timer):
    gpu = simulate("sm_90").gpu
    x, w = normal(3, 256, dtype=DTYPE), random_codes(64, 256, DTYPE).pack("cpu")
    pm.linear(x, w)
    estimated = pm.explain(x, w).config
    (result,) = pm.tune(w, tokens=[2, 3])
    assert result == ((64, 256), 3, result.config, 1.0, estimated, 3.0)
    pm.linear(x, w)
    assert pm.explain(x, w).config == result.config != estimated
    assert gpu.launches[-1].binary.ptx == pm.explain(x, w).ptx


def test_tuning_needs_somewhere_to_keep_its_results(simulate, empty_cache, monkeypatch):
    simulate("sm_90")
    (empty_cache / "file").touch()
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(empty_cache / "file"))
    with pytest.raises(OSError, match="PACKMUL_CACHE_DIR"):
        pm.tune(random_codes(64, 256, DTYPE).pack("cpu"), [1])


def test_a_wrong_kernel_cannot_win(simulate, empty_cache, scripted_timer, monkeypatch):
    simulate("sm_90")
    configs = []

    def linear(*args, config, **kwargs):
        configs.append(config)
        y = pm.linear(*args, config=config, **kwargs)
        y[0, 5] += 1000 * (len(configs) == 3)
        return y

    monkeypatch.setattr(trials, "linear", linear)
    with pytest.warns(UserWarning, match="is wrong"):
        (result,) = pm.tune(random_codes(64, 256, DTYPE).pack("cpu"), [1])
    assert result.config == configs[1]


@pytest.mark.parametrize("fused", [False, True])
def test_tuning_on_a_gpu(cuda, empty_cache, monkeypatch, fused):
    monkeypatch.setattr(tuning, "_CONTENDERS", 3)
    codes = random_codes(1024, 2048, DTYPE)
    w, x = codes.pack(cuda), normal(40, 2048, dtype=DTYPE).to(cuda)
    options = {"epilogue": gated_sum, "operands": (x[:, :512].clone(),)} if fused else {}
    results = pm.tune(w, [1, 40], **options)
    assert [result.tokens for result in results] == [1, 40]
    explanation = pm.explain(x, w, **options)
    assert explanation.config == results[1].config
    assert "tuning measured" in explanation
    assert_close(pm.linear(x, w), x, codes.dense())


def test_each_matmul_of_a_layer_of_experts_is_tuned(simulate, empty_cache, scripted_timer):
    gpu, layer = simulate("sm_90").gpu, small_layer("cpu")
    tuning.Timer(None).time.side_effect = [Timing(t, t) for t in (2.0, 1.0) * 2]
    with mock.patch.object(tuning, "_CONTENDERS", 2), torch.no_grad():
        first, second = pm.tune(layer, tokens=[1])
        layer(normal(1, 128, dtype=DTYPE), torch.tensor([[0, 1]]), torch.ones(1, 2))
    assert (first.shape, second.shape) == ((64, 128), (128, 32))
    for result, launch in zip((first, second), gpu.launches[-2:], strict=True):
        assert result.config != result.estimated_config
        config = Config.parse(result.config)
        assert launch.shape.threads // 32 - 2 == config.channels * config.parts // 16


def test_a_timer_leaves_the_memory_of_queued_work_alone(cuda):
    Timer(cuda)  # loading its kernels waits for the device
    temporary, kept = torch.zeros(1, device=cuda), torch.empty(1, device=cuda)
    torch.cuda._sleep(10**8)
    kept.copy_(temporary)
    with mock.patch.object(torch, "zeros", return_value=temporary):  # as the allocator may
        Timer(cuda)
    assert kept.item() == 0


@pytest.mark.filterwarnings("error:.*is wrong")
@pytest.mark.parametrize("activations", [None, "fp8"])
def test_tuning_experts_on_a_gpu(cuda, empty_cache, monkeypatch, activations):
    monkeypatch.setattr(tuning, "_CONTENDERS", 2)
    layer = small_layer(cuda, activations=activations)
    assert [result.tokens for result in pm.tune(layer, [3])] == [3, 3]
    (result,) = pm.tune(layer.down, [9])
    assert pm.explain(torch.ones(9, 32, dtype=DTYPE), layer.down).config == result.config


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: pm.warmup(w, max_tokens=0), ValueError, "max_tokens is 0"),
        (lambda w: pm.warmup(w, dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda w: pm.warmup(torch.ones(3)), TypeError, "target is a Tensor"),
        (lambda w: pm.warmup(torch.nn.ReLU()), ValueError, "no quantized layer"),
        (lambda w: pm.warmup(pm.Linear(w), epilogue=pm.swiglu), TypeError, "bare weight"),
        (lambda w: pm.tune(w, tokens=16), TypeError, "tokens is 16"),
        (lambda w: pm.tune(w, tokens=[1.5]), ValueError, "tokens is 1.5"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(random_codes(16, 128, DTYPE).pack("cpu"))
