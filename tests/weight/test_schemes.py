"""Whatever a weight supports, for every kind of scheme."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load, save

import packmul as pm
from packmul.formats import FORMATS
from packmul.weight.state import Stored, to_state
from tests.weight.samples import assert_product, on_each_device, randn, values_of
from tests.weight.variants import BF16, E4M3, E8M0, F16, F32, build, each_variant, variant


@on_each_device
@each_variant
def test_packing_slicing_and_joining_keep_every_value(target, name):
    v, other = variant(name, 70, 600), variant(name, 70, 600, seed=1)
    w, twin = v.pack(target.device), other.pack(target.device)
    assert values_of(w).equal(v.values)
    for columns in [slice(None), slice(100), slice(128, 500), slice(272, 600), slice(35, 41)]:
        assert values_of(w[3:69:5, columns]).equal(v.values[3:69:5, columns])
    for cut in (16, 192, 384):
        assert values_of(torch.cat([w[:, :cut], w[:, cut:]], 1)).equal(v.values)
    assert values_of(torch.cat([w[:5], twin])).equal(torch.cat([v.values[:5], other.values]))
    assert values_of(pm.interleave(w, twin)).equal(pm.interleave(v.values, other.values))


@on_each_device
@each_variant
def test_copies_and_states_keep_every_value(target, name):
    v = variant(name, 20, 300)
    w = v.pack(target.device)
    for twin in (w.clone(), w.half(), w.cpu(), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert values_of(twin).equal(v.values)
    assert values_of(variant(name, 20, 300, seed=1).pack(target.device).copy_(w)).equal(v.values)

    state = pm.Linear(w).state_dict()
    layer = pm.Linear(w.to("meta")).to_empty(device=target.device)
    assert values_of(layer.weight).isfinite().all()
    assert sorted(layer.load_state_dict({}, strict=False).missing_keys) == sorted(state)
    layer.load_state_dict(load(save(state)))
    assert values_of(layer.weight).equal(v.values)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_products_and_gradients_on_the_cpu(name, dtype):
    for n, k in [(1, 1), (70, 333), (64, 576)]:
        v, x = variant(name, n, k), randn(2, 3, k, dtype=dtype).requires_grad_()
        y, dy = pm.linear(x, v.pack()), randn(2, 3, n, dtype=dtype)
        assert_product(y, x, v.values)
        assert_product(torch.autograd.grad(y, x, dy)[0], dy, v.values.T)


@each_variant
def test_products_on_a_gpu(cuda, name):
    v = variant(name, 200, 1000)
    for dtype, m in [(F16, 1), (BF16, 300)]:
        x = randn(m, 1000, dtype=dtype).to(cuda).requires_grad_()
        y, dy = pm.linear(x, v.pack(cuda)), randn(m, 200, dtype=dtype).to(cuda)
        assert_product(y, x, v.values)
        assert_product(torch.autograd.grad(y, x, dy)[0], dy, v.values.T)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", FORMATS)
def test_an_x_of_zeros_returns_the_bias(device, format):
    w, bias = pm.quantize(randn(200, 160).to(device), format), torch.arange(200.0, device=device)
    for dtype, m in [(BF16, 1), (F16, 300)]:
        y = pm.linear(torch.zeros(m, 160, dtype=dtype, device=device), w, bias.to(dtype))
        assert y.equal(bias.to(dtype).expand(m, -1))


def test_fused_nvfp4_weights_keep_their_own_outer_scales(target):
    parts = [pm.quantize((randn(16, 128) * size).to(target.device), "nvfp4") for size in (1e-3, 50)]
    x, w = randn(2, 128).to(target.device), torch.cat(parts)
    apart = torch.cat([pm.linear(x, part, batch_invariant=True) for part in parts], 1)
    assert pm.linear(x, w, batch_invariant=True).equal(apart)
    assert_product(apart, x, torch.cat([values_of(part) for part in parts]))
    with pytest.raises(ValueError, match="outer scales differ"):
        torch.cat(parts, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("n", "shards"), [(576, 1), (640, 8)])
def test_block_fp8_may_end_or_be_sharded_inside_a_block(device, n, shards):
    v, x = variant("fp8-blocks", n, 384), randn(3, 384).to(device)
    w, step = v.pack(device), n // shards
    y = torch.cat([pm.linear(x, w[start : start + step]) for start in range(0, n, step)], 1)
    assert_product(y, x, v.values)


def test_int8_scales_stay_small_where_the_cut_allows():
    w = variant("q4_k", 8, 1024).pack()
    assert [w[:, at:]._layout.scheme.scale_dtype for at in (256, 384, 32)] == [
        torch.int8,
        torch.int8,
        F32,
    ]
    with pytest.raises(ValueError, match="cuts a group of float32 outer scales"):
        build(8, 512, "int4", 32, torch.int8, outer=F32).pack()[:, 32:]


def test_other_spellings_of_the_same_weight():
    v = variant("nvfp4", 8, 64)
    scales, outer = v.arguments["scales"], v.arguments["outer_scales"]
    w = v.pack(scales=scales.view(torch.uint8), outer_scales=outer.expand(8, 1), group_size="auto")
    assert (w.dtype, values_of(w).tolist()) == (BF16, v.values.tolist())
    v = build(8, 64, "fp8", "tensor")
    assert values_of(v.pack(scales=v.arguments["scales"][0, 0], group_size="auto")).equal(v.values)


def test_float_zeros_are_kept_exactly_and_whole_ones_stay_small():
    codes, scales = torch.zeros(1, 32, dtype=torch.uint8), torch.ones(1, 1, dtype=BF16)
    for zero, kind in [(7.0, "integer"), (7.001, "float"), (-1.0, "float")]:
        w = pm.pack(codes, "int4", scales=scales, zeros=torch.tensor([[zero]]))
        assert (w._layout.scheme.zero_kind, w.dtype) == (kind, BF16)
        assert w.dequantize(F32).equal(torch.full((1, 32), -zero))


def ones(*shape, dtype=BF16):
    return torch.ones(shape).to(dtype)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("fp6", {"zeros": ones(8, 2)}, ValueError, "zeros is given, but fp6 takes no zero points"),
        ("int5-offsets", {"zeros": ones(8, 10)}, ValueError, "zeros and offsets are both given"),
        ("int5-offsets", {"offsets": ones(8, 9)}, ValueError, r"offsets has shape \[8, 9\]"),
        ("int5-offsets", {"offsets": ones(8, 10) / 0}, ValueError, r"offsets\[0, 0\] is inf"),
        ("int5-offsets", {"outer_scales": ones(1)}, ValueError, "only if the scales are int8"),
        ("fp8-blocks", {"scales": ones(8, 3)}, ValueError, r"\(128, 128\) it must be \[1, 3\]"),
        ("fp8-blocks", {"scales": ones(1, 3, dtype=torch.uint8)}, TypeError, "scales.dtype is"),
        ("ternary-tensor", {"scales": ones(8, 1)}, ValueError, r"it must be \[1, 1\]"),
        ("q4_k", {"outer_offsets": None}, ValueError, "outer_offsets is missing"),
        ("q4_k", {"outer_offsets": ones(8, 2)}, TypeError, "it must be torch.float16"),
        ("q4_k", {"offsets": ones(8, 10)}, TypeError, "both must be torch.int8"),
        ("q6_k", {"outer_scales": None}, TypeError, "such scales need outer_scales"),
        ("q6_k", {"outer_scales": ones(1)}, ValueError, r"it must be \[8, 2\]"),
        ("q6_k", {"g_idx": torch.arange(300) % 19}, ValueError, "groups of adjacent columns"),
        ("nvfp4", {"outer_scales": 0.5}, TypeError, "outer_scales is a float"),
        ("nvfp4", {"outer_scales": ones(1, dtype=E8M0)}, TypeError, "outer_scales.dtype is"),
        ("nvfp4", {"scales": (ones(8, 19) * torch.nan).to(E4M3)}, ValueError, "is nan"),
        (
            "nvfp4",
            {"scales": ones(8, 19) * 1e30, "outer_scales": ones(1) * 1e30},
            ValueError,
            r"\(scales \* outer_scales\)\[0, 0\] is inf",
        ),
    ],
)
def test_pack_names_a_bad_argument(name, changes, error, message):
    with pytest.raises(error, match=message):
        variant(name, 8, 300).pack(**changes)


def header_of(state):
    return json.loads(bytes(state["header"].tolist()))


@pytest.mark.parametrize(
    ("name", "fields", "parts"),
    [
        ("codebook", {"format": "codebook", "values": [0.75, -2, 0.125, 1.5, -0.375]}, {}),
        (
            "q4_k",
            {"zeros": "offset", "outer": {"group_size": 256, "dtype": "float16", "divides": False}},
            {"zeros": torch.int8, "outer_scales": F16, "outer_offsets": F16},
        ),
        ("mxfp4", {"scale_dtype": "float8_e8m0fnu"}, {"scales": torch.uint8}),
        ("act-order", {"shape": [8, 64], "columns": 64}, {"columns": torch.int32}),
    ],
)
def test_the_state_is_the_documented_one(name, fields, parts):
    state = to_state(variant(name, 8, 64).pack())
    assert header_of(state) == header_of(state) | fields
    assert {part: state[part].dtype for part in parts} == parts


@pytest.mark.parametrize(
    ("name", "fields", "filled", "message"),
    [
        ("codebook", {"values": [1, None]}, {}, r"values\[1\] is a NoneType"),
        ("codebook", {"format": "int3"}, {}, "a codebook has values, and no other"),
        ("codebook", {}, {"codes": 255}, "codes holds 7"),
        ("fp8-blocks", {}, {"codes": 0x7F}, "stands for NaN or Inf"),
        ("fp8-blocks", {"zeros": "offset"}, {}, "fp8 takes no offsets"),
        ("mxfp4", {}, {"scales": 255}, r"scales\[0, 0\] is nan"),
        ("nvfp4", {"outer": {"group_size": None}}, {}, "dtype is 'missing'"),
        (
            "nvfp4",
            {"outer": {"group_size": None, "dtype": "float32", "divides": True}},
            {"outer_scales": 0},
            "outer_scales holds 0",
        ),
        ("act-order", {"columns": 63}, {}, "columns is 63"),
        ("act-order", {}, {"columns": 0}, "must hold each column from 0 to 63 once"),
    ],
)
def test_a_damaged_state_is_refused(name, fields, filled, message):
    state = to_state(variant(name, 8, 64).pack())
    text = json.dumps(header_of(state) | fields).encode()
    state["header"] = torch.tensor(list(text), dtype=torch.uint8)
    for part, value in filled.items():
        state[part].fill_(value)
    with pytest.raises(ValueError, match=message):
        Stored.parse(state)
