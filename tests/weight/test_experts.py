"""Weights of shape `[E, N, K]`."""

import copy
import pickle

import pytest
import torch
from numpy import s_
from safetensors.torch import load, save

import packmul as pm
from packmul.formats import FORMATS, Quantized, Scheme
from packmul.weight.checks import MAX_EXPERTS
from packmul.weight.copies import overwrite
from packmul.weight.create import from_source
from packmul.weight.state import Stored, to_state
from packmul.weight.streams import Source
from tests.weight.memory import peak_bytes
from tests.weight.samples import assert_product, on_each_device, randn, sample, values_of
from tests.weight.variants import BF16, F16, F32, build, each_variant, experts, stacked, variant


@on_each_device
@each_variant
def test_each_expert_lies_as_it_would_alone(target, name):
    w = (v := experts(name, 3, 21, 300)).pack(target.device)
    assert values_of(w).equal(v.values)
    size = w._layout.nbytes
    assert (w._packed.shape, w._packed.is_contiguous()) == ((3, size + -size % 128), True)
    assert not w._packed[:, size:].any()
    assert w.nbytes == sum(part.untyped_storage().nbytes() for part in w._inner().values())
    if name != "act-order":
        for expert in range(3):
            alone = variant(name, 21, 300, seed=expert).pack(target.device)
            assert (alone._layout, w._columns) == (w._layout, None)
            assert w._packed[expert, :size].equal(alone._packed)


@on_each_device
@each_variant
def test_slices_and_joins_keep_every_value(target, name):
    w = (v := experts(name, 3, 9, 400)).pack(target.device)
    for index in [1, -1, s_[1:], s_[::2], s_[:, 2:7], s_[..., 128:300], s_[2, 1::3, 272:]]:
        assert type(w[index]) is pm.Weight
        assert values_of(w[index]).equal(v.values[index]), index
    for dim, cut in [(0, 1), (1, 4), (-1, 192)]:
        before = (slice(None),) * (dim % 3)
        halves = w[*before, :cut], w[*before, cut:]
        assert values_of(torch.cat(halves, dim)).equal(v.values)
    assert values_of(torch.stack(list(w)[::-1])).equal(v.values.flip(0))
    twin = (other := experts(name, 3, 9, 400, seed=3)).pack(target.device)
    joined = values_of(pm.interleave(w, twin))
    assert joined[:, 0::2].equal(v.values)
    assert joined[:, 1::2].equal(other.values)


@on_each_device
@each_variant
def test_copies_and_states_keep_every_value(target, name):
    w = (v := experts(name, 2, 9, 300)).pack(target.device)
    for twin in (w.clone(), w.half(), w.cpu(), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert values_of(twin).equal(v.values)
    for write in (torch.Tensor.copy_, load_state_of):
        live = torch.empty_like(w.to("meta"), device=target.device)
        assert values_of(live).isfinite().all()
        addresses = [part.data_ptr() for part in live._inner().values()]
        write(live, w)
        assert values_of(live).equal(v.values)
        assert [part.data_ptr() for part in live._inner().values()] == addresses


def load_state_of(w, source):
    overwrite(w, Stored.parse(load(save(to_state(source)))).source(w.device))


@on_each_device
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"symmetric": False}),
        ("nvfp4", {}),
        ("fp8", {"group_size": (16, 128)}),
        ("ternary", {"group_size": "tensor"}),
    ],
)
def test_each_expert_is_quantized_as_if_alone(target, format, options):
    dense = (randn(3, 200, 24) * torch.tensor([1e-3, 1, 50], dtype=BF16).view(3, 1, 1)).mT
    w = pm.quantize(dense.to(target.device), format, **options)
    alone = [pm.quantize(matrix.to(target.device), format, **options) for matrix in dense]
    assert values_of(w).equal(torch.stack([values_of(matrix) for matrix in alone]))


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1), ()], ids=str)
def test_a_scale_may_serve_a_whole_expert_or_all(shape):
    codes = torch.full((3, 4, 32), 9, dtype=torch.uint8)
    scales = torch.tensor([1.0, 2, 3]).view(shape) if shape else torch.tensor(2.0)
    expected = scales.double().view(-1, 1, 1).expand(3, 4, 32)
    for w in (
        pm.pack(codes, "int4", scales=scales, group_size="tensor"),
        pm.pack(codes, "int4", scales=scales, group_size=None),
        pm.pack(codes, "int4", scales=torch.ones(3, 4, 1), outer_scales=scales),
    ):
        assert values_of(w).equal(expected)


def test_it_describes_itself_and_iterates_over_experts():
    w = (v := experts("int4-16", 3, 8, 64)).pack()
    assert (len(w), w.shape, w.numel()) == (3, (3, 8, 64), 3 * 8 * 64)
    assert repr(w).startswith("Weight([3, 8, 64], int4, groups of 16, ")
    for matrices in (list(w), w.unbind(), torch.unbind(w, dim=-3)):
        assert torch.stack([values_of(matrix) for matrix in matrices]).equal(v.values)
    w[0].copy_(w[1])
    assert values_of(w).equal(v.values[[1, 1, 2]])


@on_each_device
def test_one_expert_with_wide_scales_sets_the_flag_for_all(target):
    samples = [sample(8, 256, dtype=F32, seed=seed) for seed in range(3)]
    samples[1].scales[0] = torch.tensor([3e38, 1e-30])
    w = torch.stack([s.pack(target.device) for s in samples])
    assert [part._layout.wide_scales for part in (w, *w)] == [True, False, True, False]
    assert values_of(w).equal(torch.stack([s.values for s in samples]))


@on_each_device
def test_experts_have_their_own_orders_at_one_stored_width(target):
    generator = torch.Generator().manual_seed(0)
    v = stacked([build(8, 256, "int4", 64, zeros="integer", seed=seed) for seed in range(3)])
    codes, scales, zeros = (v.arguments[name] for name in ("codes", "scales", "zeros"))
    uneven = torch.randint(4, (256,), generator=generator)
    g_idx = torch.stack([torch.arange(256) // 64, uneven, torch.full((256,), 2)])
    for given in (g_idx, uneven):
        groups = given.view(-1, 1, 256).expand(3, 8, 256)
        values = (codes - zeros.gather(2, groups)) * scales.double().gather(2, groups)
        w, x = v.pack(target.device, g_idx=given), randn(2, 256)
        assert w._layout.k > 256
        assert (w._columns.dtype, w._columns.shape) == (torch.int32, (3, w._layout.k))
        assert values_of(w).equal(values)
        assert values_of(pickle.loads(pickle.dumps(w))).equal(values)
        assert_product(pm.linear(x, w[2].cpu()), x, values[2])
    assert v.pack(g_idx=g_idx[0])._columns is None


def test_stack_takes_different_groups_and_orders():
    plain = [build(8, 256, "int4", size, seed=size or 0) for size in (128, 64, None)]
    for variants in (plain, [*plain, build(8, 256, "int4", 32, shuffled=True)]):
        w = torch.stack([v.pack() for v in variants])
        assert values_of(w).equal(torch.stack([v.values for v in variants]))


def test_a_source_is_asked_for_one_expert_at_a_time():
    samples, events = [sample(100, 128, seed=seed) for seed in range(3)], []

    def blocks(index):
        events.append(("open", index))
        whole = Quantized(samples[index].codes, samples[index].scales)
        yield from (whole.take(slice(30)), whole.take(slice(30, None)))
        events.append(("done", index))

    def stack(count):
        scheme = Scheme(FORMATS["int4"], 128, BF16, False)
        source = Source(scheme, (count,), 100, 128, [*map(blocks, range(count))])
        return from_source(source, F16, torch.device("cpu"), None)

    w = stack(3)
    assert events == [(event, index) for index in range(3) for event in ("open", "done")]
    assert w.dtype == F16
    assert values_of(w).equal(torch.stack([s.values for s in samples]))
    with pytest.raises(ValueError, match=r"the weight has shape \[0, 100, 128\]"):
        stack(0)


@on_each_device
def test_packing_64_experts_peaks_near_the_packed_size(target):
    s = sample(1024, 1024)
    codes, scales = (part.to(target.device).expand(64, -1, -1) for part in (s.codes, s.scales))
    packed_bytes = codes.numel() // 2 + scales.nbytes
    peak = peak_bytes(target.device, lambda: pm.pack(codes, "int4", scales=scales))
    assert packed_bytes <= peak < 1.25 * packed_bytes


def test_a_write_to_all_experts_ends_with_one_fence(simulate):
    v, gpu = experts("mxfp4", 3, 16, 128), simulate("sm_90").gpu
    w = v.pack()
    for write in [v.pack, w.clone, lambda: w[1:], lambda: torch.empty_like(w), lambda: w.copy_(w)]:
        before = gpu.fences
        write()
        assert gpu.fences == before + 1


def test_the_meta_device_holds_experts_without_data():
    w = pm.quantize(torch.empty(4, 8, 256, device="meta"), "int4")
    for part, shape in [
        (w[1], (8, 256)),
        (torch.cat([w, w]), (8, 8, 256)),
        (w.dequantize(), w.shape),
    ]:
        assert (part.is_meta, part.shape) == (True, shape)
    assert to_state(w)["codes"].shape == (4, 8, 128)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_sees_the_inner_tensors(dynamic):
    torch.compiler.reset()
    w = experts("act-order", 3, 8, 64).pack(activations="int8", activation_scale=0.5)

    def inspect(x, w):
        return x * w._x_scale + w._packed[:, 0] + w._columns[:, 0] + w.shape[0]

    compiled = torch.compile(inspect, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert compiled(torch.ones(3), w).equal(inspect(torch.ones(3), w))


def damaged(name, value):
    part = experts("int4-16", 3, 8, 32).arguments[name]
    part[2, 5, 1] = value
    return {name: part}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (damaged("codes", 16), "in expert 2, codes holds 16"),
        (damaged("scales", torch.inf), r"in expert 2, scales\[5, 1\] is inf"),
        ({"scales": torch.ones(8, 2)}, r"scales has shape \[8, 2\].* must be \[3, 8, 2\]"),
        ({"outer_scales": torch.ones(2)}, r"outer_scales has shape \[2\].* must be \[3, 8, 1\]"),
        ({"g_idx": torch.zeros(2, 32).int()}, r"it must be \[32\] or \[3, 32\]"),
        ({"g_idx": torch.arange(3)[:, None].expand(3, 32)}, "in expert 2, g_idx holds 2"),
        ({"codes": torch.zeros(0, 8, 32).byte()}, "with 1 to 4096 experts"),
        ({"codes": torch.zeros(MAX_EXPERTS + 1, 1, 1).byte()}, "with 1 to 4096 experts"),
        ({"codes": torch.zeros(1, 3, 8, 32).byte()}, r"codes has shape \[1, 3, 8, 32\]"),
    ],
)
def test_pack_names_what_is_wrong(changes, message):
    with pytest.raises(ValueError, match=message):
        experts("int4-16", 3, 8, 32).pack(**changes)


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda w: w[3], IndexError, "the expert is 3; it must be from -3 to 2"),
        (lambda w: w[3:], ValueError, r"the slice has shape \[0, 8, 32\]"),
        (lambda w: w[::-1], ValueError, "need a positive step"),
        (lambda w: w[:, 0], NotImplementedError, "only slices"),
        (lambda w: w[True], NotImplementedError, "only slices"),
        (lambda w: w[[0, 1]], NotImplementedError, "only slices"),
        (lambda w: w.unbind(1), NotImplementedError, "unbind along dim 1"),
        (lambda w: torch.cat([w, w], 3), IndexError, r"dim is 3; .* 0 \(experts\)"),
        (lambda w: torch.cat([w, w[0]]), ValueError, r"tensors\[1\] is Weight\(\[8, 32\]"),
        (lambda w: torch.cat([w, w[1:]], 1), ValueError, "sizes along dim 1 may differ"),
        (lambda w: torch.cat([w] * 1366), ValueError, r"the result has shape \[4098, 8, 32\]"),
        (lambda w: torch.stack([w, w]), ValueError, r"the result has shape \[2, 3, 8, 32\]"),
        (lambda w: torch.stack([w[0], w[1, 1:]]), ValueError, "only their group sizes may differ"),
        (lambda w: w[:1].copy_(w[0]), ValueError, r"source is \[8, 32\].*overwrites: \[1, 8, 32\]"),
        (lambda w: pm.quantize(w.dequantize() / 0, "int4"), ValueError, r"in expert 0, dense\["),
    ],
)
def test_what_does_not_fit_is_refused(operation, error, message):
    with pytest.raises(error, match=message):
        operation(experts("int4-16", 3, 8, 32).pack())


def test_a_damaged_state_names_the_expert():
    state = to_state(experts("act-order", 3, 8, 64).pack())
    state["columns"][1, :2] = 0
    with pytest.raises(ValueError, match="in expert 1, columns must hold each column"):
        Stored.parse(state)
