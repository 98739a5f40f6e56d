"""The fused all-reduce, with its ranks in one process."""

import copy
import pickle
import re
from dataclasses import replace

import pytest
import torch

import packmul as pm
from packmul import planner, runtime
from packmul.formats import get_activations
from packmul.hardware import NAMED
from packmul.kernels import Kernel
from packmul.kernels import all_reduce as kernels
from packmul.kernels.launch import SmallKernel
from packmul.layouts.tiles import TiledLayout
from packmul.ops.all_reduce import Exchange, Limits
from packmul.ops.matmul import request_for
from packmul.weight.create import make_scheme
from tests.ranks import DTYPE, Ranks, Shards
from tests.reference import assert_exact, normal, seeded
from tests.simulated import card, favouring_tcgen05

SMALL = "mma tokens=8 channels=32"  # quick to simulate, and every GPU has it

on_the_newer_card = pytest.mark.parametrize(
    "kernel_target",
    [pytest.param("sim-sm90", marks=pytest.mark.sim), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


def is_empty(ranks):
    return all((inbox[kernels.HEADER_WORDS :] == kernels.EMPTY).all() for inbox in ranks.inboxes)


def assert_same_bits(results, expected):
    for y in results:
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def in_rank_order(xs, ws, bias=None, **options):
    """What the unfused kernels give."""
    total = pm.linear(xs[0], ws[0], bias, out_dtype=torch.float32, **options)
    for x, w in zip(xs[1:], ws[1:], strict=True):
        total += pm.linear(x, w, out_dtype=torch.float32, **options)
    return total.to(xs[0].dtype)


@on_the_newer_card
@pytest.mark.parametrize("ks", [(128, 300), (256, 40, 128), (128, 128, 8, 200)], ids=len)
def test_every_rank_gets_the_sum(kernel_target, ks):
    ranks, shards = Ranks(kernel_target, len(ks)), Shards(kernel_target.device, 3, 70, ks)
    for y in ranks.run(shards.linear):
        shards.check(y)
    assert is_empty(ranks)


def test_ranks_may_have_different_tiles(kernel_target):
    hardware = kernel_target.hardware
    configs = ["mma tokens=8 channels=48 parts=2", "mma tokens=32 channels=64 persistent"]
    if hardware.has_wgmma:
        configs = ["wgmma tokens=8 channels=64 split=2", "wgmma tokens=48 channels=64 persistent"]
    ranks = Ranks(kernel_target, 2)
    shards = Shards(kernel_target.device, 19, 72, (256, 128), torch.float16)
    for y in ranks.run(lambda each: shards.linear(each, config=configs[each.rank])):
        shards.check(y)


@pytest.mark.parametrize(
    ("hardware", "format", "activations", "pipeline"),
    [
        (favouring_tcgen05(card("sm_100")), "int4", None, "tcgen05"),
        (card("sm_120"), "nvfp4", "nvfp4", "mma_scaled"),
    ],
    ids=["sm100", "sm120"],
)
def test_blackwell(simulate, hardware, format, activations, pipeline):
    target = simulate(hardware)
    ws = [
        pm.quantize(normal(40, 128, dtype=DTYPE, seed=seed), format, activations=activations)
        for seed in (2, 3)
    ]
    xs = [normal(5, 128, dtype=DTYPE, seed=seed) for seed in (4, 5)]
    results = Ranks(target, 2).run(
        lambda each: each.linear(xs[each.rank], ws[each.rank], batch_invariant=True)
    )
    assert f"packmul_{pipeline}" in {launch.binary.name for launch in target.gpu.launches}
    assert_same_bits(results, in_rank_order(xs, ws, batch_invariant=True))


@on_the_newer_card
def test_float32_sums_are_added_in_rank_order_and_rounded_once(kernel_target):
    device = kernel_target.device
    w = pm.quantize(normal(32, 128, dtype=DTYPE).to(device), "int4")
    x, large = (normal(8, 128, dtype=DTYPE, seed=seed).to(device) for seed in (2, 3))
    xs = [x, large * 2**20, large * -(2**20)]
    expected = in_rank_order(xs, [w] * 3, config=SMALL)
    assert not expected.equal(in_rank_order(xs[::-1], [w] * 3, config=SMALL))
    results = Ranks(kernel_target, 3).run(lambda each: each.linear(xs[each.rank], w, config=SMALL))
    assert_same_bits(results, expected)


@on_the_newer_card
def test_ranks_may_differ_in_format_and_activations(kernel_target):
    device, dense = kernel_target.device, normal(40, 256, dtype=DTYPE)
    codes = torch.randint(16, (40, 256), dtype=torch.uint8, generator=seeded()).to(device)
    g_idx = torch.randperm(256, generator=seeded()) // 128
    ws = [
        pm.quantize(dense.to(device), "int8", activations="int8"),
        pm.pack(codes, "int4", scales=dense[:, :2].to(device) / 8, g_idx=g_idx.to(device)),
    ]
    xs = [normal(2, 3, 512, dtype=DTYPE, seed=seed).to(device)[..., ::2] for seed in (2, 3)]
    bias = normal(40, dtype=torch.float32).to(device)
    results = Ranks(kernel_target, 2).run(
        lambda each: each.linear(xs[each.rank], ws[each.rank], bias, batch_invariant=True)
    )
    assert_same_bits(results, in_rank_order(xs, ws, bias, batch_invariant=True))


@on_the_newer_card
def test_nan_and_infinity_are_data(kernel_target):
    shards = Shards(kernel_target.device, 4, 32, (128, 128))
    shards.xs[0][0, 5], shards.xs[1][1, 7] = torch.inf, torch.nan
    shards.xs[0][2, 1], shards.xs[1][2, 1] = torch.inf, -torch.inf
    bias = torch.zeros(32, device=kernel_target.device)
    bias.view(torch.int32)[3] = kernels.EMPTY
    ranks = Ranks(kernel_target, 2)
    results = ranks.run(
        lambda each: each.linear(shards.xs[each.rank], shards.ws[each.rank], bias, config=SMALL)
    )
    expected = in_rank_order(shards.xs, shards.ws, bias, config=SMALL)
    assert expected[0].isinf().any()
    assert expected[3, :3].isfinite().all()
    assert_same_bits(results, expected)
    for endpoint in ranks.endpoints:
        endpoint.check()


def run_a_sequence(target, count, timeout=None):
    """Shapes change from call to call, and no rank waits except inside its kernels."""
    shapes = [(8, 32), (1, 30), (0, 32), (5, 32), (8, 30), (2, 32)]
    sequence = [
        Shards(target.device, m, n, [128] * count, seed=10 * i) for i, (m, n) in enumerate(shapes)
    ]
    ranks = Ranks(target, count, max_tokens=8, max_channels=32, timeout=timeout)
    for results in ranks.run(lambda each: [call.linear(each, config=SMALL) for call in sequence]):
        for call, y in zip(sequence, results, strict=True):
            call.check(y)
    assert is_empty(ranks)


def test_a_rank_may_run_ahead(kernel_target):
    run_a_sequence(kernel_target, 3)


def plant(monkeypatch, pattern, replacement):
    def build(program, capability):
        headers = tuple(
            (name, re.sub(pattern, replacement, text) if "all_reduce" in name else text)
            for name, text in program.headers
        )
        assert headers != program.headers, f"the kernels have changed, and no longer hold {pattern}"
        return runtime.build(replace(program, headers=headers), capability)

    monkeypatch.setattr(SmallKernel, "binary", lambda k: build(k.program(), k.capability))
    monkeypatch.setattr(Kernel, "binary", lambda k: build(k.program(), k.hardware.capability))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(r"half \^ 1", "half", id="one half"),
        pytest.param(r"\{kEmpty, kEmpty, kEmpty, kEmpty\}", "terms[rank]", id="no emptying"),
        pytest.param(r"failure = wait\(.*;", ";", id="no waiting"),
    ],
)
def test_a_fault_in_the_protocol_is_noticed(simulate, monkeypatch, pattern, replacement):
    plant(monkeypatch, pattern, replacement)
    with pytest.raises((AssertionError, RuntimeError), match=r"not equal|gave up waiting"):
        run_a_sequence(simulate("sm_90"), 3, timeout=1e-5)


def test_a_rank_that_never_comes(kernel_target):
    ranks = Ranks(kernel_target, 3, timeout=2e-5 if kernel_target.simulated else 0.2)
    shards = Shards(kernel_target.device, 2, 32, (128, 128, 128))

    def only(*present):
        return ranks.run(
            lambda each: shards.linear(each, config=SMALL) if each.rank in present else None
        )

    first, _, third = only(0, 2)
    assert first.isnan().all()
    assert third.isnan().all()
    for rank in (0, 2):
        with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
            shards.linear(ranks.endpoints[rank], config=SMALL)

    # The others' sums are still in its inbox, but it is told of the failure instead.
    ranks.endpoints[1].check()
    assert only(1)[1].isnan().all()
    with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
        ranks.endpoints[1].check()


def test_calls_queued_behind_a_failure_neither_send_nor_wait(simulate, monkeypatch):
    """As when a graph is replayed, so that the host has no say."""
    target = simulate("sm_90")
    ranks = Ranks(target, 2, timeout=1e-5)
    shards, lonely = Shards(target.device, 2, 32, (128, 128)), ranks.endpoints[0]
    monkeypatch.setattr(lonely, "check", lambda: None)
    shards.linear(lonely, config=SMALL)
    sent, naps = ranks.inboxes[1].clone(), []
    monkeypatch.setattr(target.gpu, "_give_way", lambda: naps.append(None))
    for _ in range(2):
        assert shards.linear(lonely, config=SMALL).isnan().all()
    assert ranks.inboxes[1].equal(sent)
    assert len(naps) == 4  # one before each launch


@on_the_newer_card
def test_ranks_that_disagree_on_the_tokens_fail(kernel_target):
    ranks = Ranks(kernel_target, 2, timeout=2e-5 if kernel_target.simulated else 0.2)
    shards = Shards(kernel_target.device, 4, 32, (128, 128))
    shards.xs[1] = shards.xs[1][:3]
    longer, _ = ranks.run(lambda each: shards.linear(each, config=SMALL))
    assert longer[3].isnan().all()
    with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
        ranks.endpoints[0].check()


def test_a_compiled_graph_keeps_every_call_in_order(simulate):
    target = simulate("sm_90")
    ranks, shards = Ranks(target, 2), Shards(target.device, 8, 32, (128, 128))
    torch.compiler.reset()

    def forward(endpoint, x, w):
        assert endpoint.fits(x, w, shards.bias)
        endpoint.linear(-x, w, config=SMALL)  # unused here, but the peer waits for it
        return endpoint.linear(x, w, shards.bias, config=SMALL)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (8, 3):
        _, y = ranks.run(
            lambda each, m=m: (compiled if each.rank else forward)(
                each, shards.xs[each.rank][:m].clone(), shards.ws[each.rank]
            )
        )
        assert_exact(y, shards.x[:m], shards.dense, shards.bias)


def test_what_fits(simulate):
    target = simulate("sm_90")
    endpoint = Ranks(target, 2, max_tokens=6, max_channels=32).endpoints[0]
    w = pm.quantize(normal(33, 128, dtype=DTYPE), "int4")
    x, narrow = torch.zeros(7, 128, dtype=DTYPE), w[:32]
    learning = torch.zeros(32, requires_grad=True)
    assert endpoint.fits(x[:6].view(2, 3, 128), narrow)
    assert endpoint.fits(x[:0], narrow)
    with torch.no_grad():
        assert endpoint.fits(x[:1], narrow, learning)
    with torch.autocast("cpu"):
        assert endpoint.fits(x[:1].float(), narrow)

    for arguments, error, message in [
        ((x, narrow), ValueError, r"shape \[7, 32\]; it must fit max_tokens=6"),
        ((x[:1], w), ValueError, "max_channels=32"),
        ((x[:1].float(), narrow), TypeError, "x.dtype is torch.float32"),
        ((x[:1].clone().requires_grad_(), narrow), ValueError, "no gradient"),
        ((x[:1], narrow, learning), ValueError, "no gradient"),
    ]:
        assert not endpoint.fits(*arguments)
        with pytest.raises(error, match=message):
            endpoint.linear(*arguments)
    assert not target.gpu.launches


def test_bad_arguments_are_refused_before_anything_is_sent(simulate):
    target = simulate("sm_90")
    endpoint = Ranks(target, 2).endpoints[0]
    dense, x = normal(32, 128, dtype=DTYPE), torch.zeros(2, 128, dtype=DTYPE)
    w, experts = pm.quantize(dense, "int4"), pm.quantize(dense.view(2, 16, 128), "int4")
    for arguments, options, error, message in [
        ((x, dense), {}, TypeError, "must be a Weight"),
        ((x, experts), {}, ValueError, r"it must be \[N, K\]"),
        ((x[:, :64], w), {}, ValueError, r"it must be \[\.\.\., 128\]"),
        ((x.to("meta"), w), {}, ValueError, "x is on meta"),
        ((x, w, x[0]), {}, ValueError, "bias has shape"),
        ((x, w), {"batch_invariant": 1}, TypeError, "batch_invariant is 1"),
        ((x, w), {"config": "cublas tokens=8 channels=16"}, ValueError, "cannot fuse"),
    ]:
        with pytest.raises(error, match=message):
            endpoint.linear(*arguments, **options)
    assert not target.gpu.launches


def test_a_copy_shares_the_inboxes_and_a_pickle_is_refused(simulate):
    endpoint = Ranks(simulate("sm_90"), 2).endpoints[0]
    assert copy.deepcopy([endpoint])[0] is endpoint
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(endpoint)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ((0, 64, 1), "max_tokens is 0"),
        ((8, 2.0, 1), "max_channels is 2.0"),
        ((1 << 20, 8192, 1), "their product must be at most"),
        ((8, 64, float("inf")), "timeout is inf"),
        ((8, 64, None), "timeout is None"),
    ],
)
def test_limits_that_are_refused(limits, message):
    with pytest.raises(ValueError, match=message):
        Limits(*limits)


def test_an_exchange_needs_a_gpu():
    with pytest.raises(RuntimeError, match=r"device is cpu; .* needs an NVIDIA GPU"):
        Exchange(None, "cpu")


@pytest.mark.parametrize(
    ("arch", "m", "activations"),
    [*((arch, 8, None) for arch in NAMED), ("sm_90", 64, "fp8"), ("sm_100", 64, None)],
)
def test_the_largest_group_compiles_without_spills(arch, m, activations):
    hardware, epilogue = NAMED[arch], kernels.SendingEpilogue(ranks=kernels.MAX_RANKS)
    scheme = make_scheme("int4", 128, DTYPE, True, activations=get_activations(activations)[0])
    request = request_for(hardware, TiledLayout(scheme, 8192, 3584), m, DTYPE, None, epilogue)
    adder = kernels.sum_kernel(hardware, kernels.MAX_RANKS, DTYPE, 8192)
    for binary in (planner.favourite(request).binary(), adder.binary()):
        assert binary.is_clean, binary.log
