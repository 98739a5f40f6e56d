"""Act-order weights, whole and as shards along K."""

from unittest import mock

import pytest
import torch

import packmul as pm
from packmul.models.sites import find_sites, needs
from packmul.runtime import compiler
from packmul.tuning import trials
from tests.weight.samples import assert_product, randn, values_of
from tests.weight.variants import BF16, F32, build

whole_and_shard = pytest.mark.parametrize("columns", [slice(None), slice(7, 200)], ids=str)


def shuffled(device="cpu", columns=slice(None), n=32, k=384, seed=0):
    v = build(n, k, "int4", 128, shuffled=True, seed=seed)
    return v.pack(device)[:, columns], v.values[:, columns]


@whole_and_shard
def test_products_gradients_and_epilogues(target, columns):
    w, values = shuffled(target.device, columns)
    x, bias = randn(2, 3, w.shape[1]).to(target.device), randn(32).to(target.device)
    y = pm.linear(x, w, bias, out=x.new_empty(2, 3, 32))
    assert_product(y, x, values, bias)
    assert pm.linear(x[:, :0], w).shape == (2, 0, 32)
    assert pm.linear(x[1, 2], w, bias, batch_invariant=True).shape == (32,)
    if not target.simulated or columns == slice(None):
        assert_product(pm.linear(x, w, epilogue=torch.neg), x, -values)
    dy = randn(2, 3, 32, seed=1).to(target.device)
    (dx,) = torch.autograd.grad(pm.linear(x.requires_grad_(), w, bias), x, dy)
    assert_product(dx, dy, values.T)
    with pytest.raises(ValueError, match=rf"it must be \[\.\.\., {w.shape[1]}\]"):
        pm.linear(x[..., 1:], w)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@whole_and_shard
def test_compile_and_export(device, columns):
    torch.compiler.reset()
    w, values = shuffled(device, columns)
    layer = pm.Linear(w)
    for forward, sign in [(layer, 1), (lambda x: pm.linear(x, w, epilogue=torch.neg), -1)]:
        compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
        for m in (7, 20):
            x = randn(m, w.shape[1]).to(device)
            assert_product(compiled(x), x, sign * values)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    assert_product(program.module()(x[:3]), x[:3], values)


def test_padding_reads_nothing_of_x():
    w, _ = shuffled(columns=slice(100))
    assert w._layout.k > 100
    positive = values_of(w) > 0
    for column in (0, 99):
        x = torch.zeros(100).index_fill_(0, torch.tensor(column), torch.inf)
        assert pm.linear(x, w)[positive[:, column]].isposinf().all()


def test_a_shard_may_come_with_all_the_scales_and_is_padded_little():
    v = build(64, 4096, "int4", 128, shuffled=True)
    codes, g_idx, whole = v.arguments["codes"], v.arguments["g_idx"], v.pack()
    assert whole.nbytes == v.pack(g_idx=None).nbytes + 4 * 4096
    for count, most in [(2, 1.2), (8, 1.6)]:
        k = 4096 // count
        shard = v.pack(codes=codes[:, -k:], g_idx=g_idx[-k:])
        assert values_of(shard).equal(v.values[:, -k:])
        assert shard._layout.k == whole[:, -k:]._layout.k < most * k


def test_groups_of_adjacent_columns_need_no_gather():
    v = build(8, 300, "int4", 128)
    scales, g_idx = v.arguments["scales"], torch.arange(300) // 128
    w = v.pack(g_idx=g_idx)
    assert (repr(w), values_of(w).tolist()) == (repr(v.pack()), v.values.tolist())
    assert values_of(v.pack(scales=scales.flip(1), g_idx=2 - g_idx)).equal(v.values)


def test_rows_join_only_in_the_same_order_and_columns_in_any():
    v = build(8, 256, "int4", 128, shuffled=True)
    w, plain = v.pack(), v.pack(g_idx=None)
    for other in (plain, v.pack(g_idx=v.arguments["g_idx"].flip(0))):
        for join in (lambda a, b: torch.cat([a, b]), pm.interleave):
            with pytest.raises(ValueError, match="the same g_idx"):
                join(w, other)
        joined = torch.cat([other[:, :50], w], 1)
        assert values_of(joined).equal(torch.cat([values_of(other)[:, :50], v.values], 1))
    with pytest.raises(ValueError, match="act-order in 256 stored columns; it must match"):
        plain.copy_(w)


def reordered(device):
    v = build(32, 384, "int4", 128, shuffled=True, seed=1)
    return v.pack(device, codes=v.arguments["codes"].flip(1), g_idx=v.arguments["g_idx"].flip(0))


def test_loading_another_order_keeps_addresses():
    layer, new, x = pm.Linear(shuffled()[0]), reordered("cpu"), randn(2, 384)
    address = layer.weight._columns.data_ptr()
    layer.load_state_dict(pm.Linear(new).state_dict())
    assert layer.weight._columns.data_ptr() == address
    assert_product(layer(x), x, values_of(new))


def test_a_weight_owns_its_order():
    w, values = shuffled()
    for twin in (w.clone(), torch.cat([w]), w.float()):
        twin.copy_(reordered("cpu"))
    assert values_of(w).equal(values)
    w[:].copy_(reordered("cpu"))
    assert values_of(w).equal(values_of(reordered("cpu")))


def test_a_graph_replays_with_another_x_and_another_order(cuda):
    layer, new, x = pm.Linear(shuffled(cuda)[0]), reordered(cuda), randn(2, 384).to(cuda)
    shard, values = shuffled(cuda, slice(200))
    layer(x), pm.linear(x[:, :200], shard)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, part = layer(x), pm.linear(x[:, :200], shard)
    x.copy_(randn(2, 384, seed=1))
    layer.load_state_dict(pm.Linear(new).state_dict())
    graph.replay()
    assert_product(y, x, values_of(new))
    assert_product(part, x[:, :200], values)


def test_warmup_explain_and_tunes_reference_see_the_stored_k(simulate):
    simulate("sm_80")
    w, values = shuffled(columns=slice(7, 200))
    x = randn(2, 193)
    pm.warmup(w, 2)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError):
        assert_product(pm.linear(x, w), x, values)
    assert f"gathers x into the {w._layout.k} stored columns" in pm.explain(x, w).summary
    (site,) = find_sites(w, BF16, None, (), False)
    assert needs(site, 2).request.k >= w._layout.k
    assert_product(trials._product(x, w, None), x.to(F32), values)


def test_tune(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path))
    w, values = shuffled(cuda, slice(500), n=256, k=1024)
    (tuned,) = pm.tune(w, [4])
    x = randn(4, 500).to(cuda)
    assert_product(pm.linear(x, w, config=tuned.config), x, values)


@pytest.mark.parametrize(
    ("g_idx", "error", "message"),
    [
        (torch.arange(256) % 3, ValueError, "g_idx holds 2; it must be from 0 to 1"),
        (torch.arange(256) * 2**50, ValueError, "it must be from 0 to 1"),
        (torch.arange(256) % 2 - 1, ValueError, "g_idx holds -1"),
        (torch.zeros(255, dtype=torch.int32), ValueError, r"it must be \[256\]"),
        (torch.zeros(256), TypeError, "g_idx.dtype is torch.float32"),
        ([0] * 256, TypeError, "g_idx is a list"),
    ],
)
def test_a_bad_g_idx_is_named(g_idx, error, message):
    with pytest.raises(error, match=message):
        build(8, 256, "int4", 128).pack(g_idx=g_idx)
