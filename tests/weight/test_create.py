import numpy as np
import pytest
import torch

import packmul as pm
from packmul.formats import FLOAT_DTYPES
from tests.weight.memory import peak_bytes
from tests.weight.samples import each_kind, on_each_device, randn, sample, values_of


@on_each_device
@each_kind
def test_dequantize_is_exact_and_rounds_once(target, kind):
    for n, k in [(1, 1), (70, 333), (130, 8200)]:
        s = sample(n, k, **kind)
        w = s.pack(target.device)
        assert (w.shape, w.dtype, w.device) == ((n, k), kind["dtype"], target.device)
        assert w.dequantize().dtype == w.dtype
        for dtype in (torch.float64, *FLOAT_DTYPES):
            working = s.values.to(torch.promote_types(dtype, torch.float32))
            assert w.dequantize(dtype).cpu().equal(working.to(dtype))


@on_each_device
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("group_size", [32, None])
def test_scales_at_both_ends_of_their_range_are_kept(target, dtype, group_size):
    s, info = sample(8, 64, "int4", group_size, dtype), torch.finfo(dtype)
    ends = torch.tensor([info.max, -info.smallest_normal * info.eps, 0, info.smallest_normal])
    s.scales[:4] = ends[:, None]
    s.scales[4:, 0] = ends
    assert values_of(s.pack(target.device)).equal(s.values)


@on_each_device
@each_kind
def test_a_weight_owns_its_memory(target, kind):
    s = sample(64, 128, **kind)
    w, expected = s.pack(target.device), s.values
    s.codes.zero_()
    s.scales.zero_()
    assert values_of(w).equal(expected)
    assert w.nbytes == w._packed.untyped_storage().nbytes()


@pytest.mark.parametrize("zeros_dtype", [torch.int64, torch.int8, torch.float16], ids=str)
def test_pack_takes_any_strides_and_any_type_of_whole_zeros(zeros_dtype):
    s = sample(20, 256, zeros=True)
    codes, scales, zeros = (part.T.contiguous().T for part in (s.codes, s.scales, s.zeros))
    w = pm.pack(codes, "int4", scales=torch.nn.Parameter(scales), zeros=zeros.to(zeros_dtype))
    assert values_of(w).equal(s.values)
    assert not w.requires_grad


def test_quantize_takes_any_strides_and_leaves_its_input_alone():
    dense = randn(128, 70, dtype=torch.float32)
    parameter = torch.nn.Parameter(dense.clone())
    w = pm.quantize(parameter.T, "int4")
    assert values_of(w).equal(values_of(pm.quantize(dense.T.contiguous(), "int4")))
    assert parameter.equal(dense)
    assert not w.requires_grad


def test_a_group_size_may_come_from_numpy():
    layer = pm.Linear(pm.quantize(randn(2, 64), "int4", group_size=np.int64(32)))
    assert layer.state_dict()["weight_scales"].shape == (2, 2)


def test_the_meta_device_gives_a_weight_without_data():
    for w in (pm.quantize(torch.empty(8, 256, device="meta"), "int4"), sample(8, 256).pack("meta")):
        assert (w.is_meta, w.shape, w.dequantize().is_meta) == (True, (8, 256), True)


@on_each_device
def test_packing_64_experts_peaks_near_the_packed_size(target):
    s = sample(1024, 1024)
    codes, scales = (part.to(target.device).repeat(64, 1) for part in (s.codes, s.scales))
    packed_bytes = codes.numel() // 2 + scales.nbytes
    peak = peak_bytes(target.device, lambda: pm.pack(codes, "int4", scales=scales))
    assert packed_bytes <= peak < 1.25 * packed_bytes


@on_each_device
def test_quantizing_needs_less_than_two_dense_copies(target):
    dense = randn(64, 2048).to(target.device).repeat(32, 1)
    assert peak_bytes(target.device, lambda: pm.quantize(dense, "int4")) < 2 * dense.nbytes


def full(value, dtype=torch.float16, shape=(4, 2)):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": [[1]]}, TypeError, "codes is a list; it must be a dense torch.Tensor"),
        ({"codes": full(1, torch.int32, (4, 256))}, TypeError, "codes.dtype is torch.int32"),
        ({"codes": full(1, torch.uint8, (256,))}, ValueError, r"codes has shape \[256\]"),
        ({"codes": full(1, torch.uint8, (0, 256))}, ValueError, "each from 1 to 2147483647"),
        ({"codes": full(16, torch.uint8, (4, 256))}, ValueError, "codes holds 16; .* 0 to 15"),
        ({"format": "int9"}, ValueError, "format is 'int9'; it must be one of .*int4"),
        ({"format": 4}, ValueError, "format is 4"),
        ({"group_size": 100}, ValueError, "group_size is 100; it must be .*multiple of 16"),
        ({"group_size": -1}, ValueError, "group_size is -1"),
        ({"group_size": 128.0}, ValueError, "group_size is 128.0"),
        ({"scales": None}, TypeError, "scales is a NoneType"),
        ({"scales": full(1, shape=(2, 4))}, ValueError, r"scales has shape \[2, 4\].*\[4, 2\]"),
        ({"scales": full(1, torch.float64)}, TypeError, "scales.dtype is torch.float64"),
        ({"scales": full(torch.inf)}, ValueError, r"scales\[0, 0\] is inf"),
        ({"scales": full(1).to("meta")}, ValueError, "scales is on meta; it must be on cpu"),
        ({"zeros": 8}, TypeError, "zeros is a int"),
        ({"zeros": full(8, shape=(4,))}, ValueError, r"zeros has shape \[4\]"),
        ({"zeros": full(-1, torch.int8)}, ValueError, "zeros holds -1"),
        ({"zeros": full(torch.nan)}, ValueError, "zeros.0, 0. is nan"),
    ],
)
def test_pack_names_a_bad_argument(change, error, message):
    good = {"codes": full(1, torch.uint8, (4, 256)), "format": "int4", "scales": full(1)}
    with pytest.raises(error, match=message):
        pm.pack(**good | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dense": torch.nn.Linear(2, 2)}, TypeError, "dense is a Linear"),
        ({"dense": torch.eye(2).to_sparse()}, TypeError, "dense is sparse"),
        ({"dense": full(1, torch.int8)}, TypeError, "dense.dtype is torch.int8"),
        ({"dense": full(1, shape=(1, 2, 3, 4))}, ValueError, r"dense has shape \[1, 2, 3, 4\]"),
        ({"dense": full(1, shape=(1, 1)).expand(2**31, 1)}, ValueError, "from 1 to 2147483647"),
        ({"symmetric": "no"}, TypeError, "symmetric is 'no'; it must be True or False"),
    ],
)
def test_quantize_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        pm.quantize(**{"dense": full(1), "format": "int4"} | change)


@on_each_device
@pytest.mark.parametrize("shape", [(70, 256), (3, 70, 256)], ids=str)
@pytest.mark.parametrize("format", ["fp4", "nvfp4"])
def test_a_weight_is_quantized_as_its_values_are(target, shape, format):
    codes, scales = (randn(*shape).abs() * 5).clamp(max=15).byte(), randn(*shape[:-1], 2).bfloat16()
    g_idx = torch.arange(256, device=target.device) % 2
    w = pm.pack(codes.to(target.device), "int4", scales=scales.to(target.device), g_idx=g_idx)
    again, expected = (pm.quantize(each, format) for each in (w, w.dequantize()))
    assert (again.shape, again.dtype, again._layout) == (w.shape, w.dtype, expected._layout)
    assert values_of(again).equal(values_of(expected))
    assert pm.quantize(w.to("meta"), format).is_meta


def test_quantizing_experts_again_never_holds_them_all_dense():
    w = pm.quantize(randn(64, 1024).bfloat16().expand(32, -1, -1), "mxfp4")
    alone = peak_bytes(w.device, lambda: pm.quantize(w[:1], "fp4"))
    assert peak_bytes(w.device, lambda: pm.quantize(w, "fp4")) < alone + w.nbytes
