"""Every code of every format, through each way of decoding it."""

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS, Outer, Quantized, Scheme, TableFormat
from packmul.hardware import TCGEN05
from packmul.weight.create import from_source
from packmul.weight.streams import Source
from tests.reference import HALF_DTYPES, seeded

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
N, K = 16, 128
SCALE_SUMS, SCRATCH = "mma tokens=32 channels=16 scale_sums", "cublas tokens=128 channels=16"


def scheme(format, group_size, scale_dtype, zeros=None, outer=None):
    format = FORMATS[format] if isinstance(format, str) else format
    return Scheme(format, group_size, scale_dtype, zeros is not None, zeros or "integer", outer)


def table(*values):
    return TableFormat("table", (len(values) - 1).bit_length(), 64, values)


SCHEMES = {
    "int4, a row": scheme("int4", None, BF16),
    "int4, zeros": scheme("int4", 32, F16, "integer"),
    "int8, zeros, a row": scheme("int8", None, F32, "integer"),
    "int3, zeros, 48": scheme("int3", 48, F32, "integer"),
    "int2, float zeros": scheme("int2", 64, BF16, "float"),
    "int8, offsets, a row": scheme("int8", None, F32, "offset"),
    "int5, offsets, 16": scheme("int5", 16, F16, "offset"),
    "Q4_K": scheme("int4", 32, torch.int8, "offset", Outer(256, F16)),
    "Q6_K": scheme("int6", 16, torch.int8, None, Outer(256, F16)),
    "nvfp4": scheme("nvfp4", 16, E4M3, None, Outer(None, F32, divides=True)),
    "nf4, e4m3": scheme("nf4", 32, E4M3, None, Outer(None, F32)),
    "int8, e4m3": scheme("int8", 64, E4M3),
    "mxfp4": scheme("mxfp4", 32, E8M0),
    "fp8, a row": scheme("fp8", None, F32),
    "table of 5": scheme(table(-3000.0, 0.0, 0.25, 17.0, 900.5), 256, F32),
    "table of 2": scheme(table(-(2.0**-20), 2.0**-19), None, BF16, None, Outer(None, F32)),
}


def every_code(scheme):
    """Codes meet many lanes, registers and zero points, and scales use their whole mantissa."""
    generator, shape, outer = seeded(scheme.format.bits), (N, scheme.groups(K)), scheme.outer
    usable = torch.tensor(scheme.format.values).isfinite().nonzero()[:, 0].byte()
    codes = usable[torch.randperm(N * K, generator=generator) % len(usable)].view(N, K)

    def numbers(dtype, size=1.0, shape=shape):
        values = torch.randn(shape, generator=generator)
        if dtype == torch.int8:
            return (40 * values).clamp(-128, 127).to(dtype)
        values = size * (values + values.sign() / 8)
        values[3, 0] *= dtype == E8M0
        return (values.abs() if dtype == E8M0 else values).to(dtype)

    top = scheme.format.max_code
    rows = Quantized(codes, numbers(scheme.scale_dtype, 2.0**-3))
    if scheme.has_zeros and scheme.zero_kind == "integer":
        rows = rows._replace(zeros=torch.linspace(0, top, N * shape[1]).round().view(shape).byte())
    elif scheme.has_zeros:
        size = top / (1 if scheme.zero_kind == "float" else 16)
        rows = rows._replace(zeros=numbers(scheme.zero_dtype, size).roll(1, 0))
    if outer is not None:
        size = 2.0**-7 if outer.group_size else 3.0
        rows = rows._replace(outer_scales=numbers(outer.dtype, size, (N + 4, 1))[4:])
    if scheme.has_outer_offsets:
        rows = rows._replace(outer_offsets=numbers(outer.dtype, 2.0**-4, (N, 1)))
    return rows


def exact_weights(scheme, rows):
    group = torch.arange(K) // (scheme.group_size or K)
    scales = rows.scales.double()[:, group]
    if scheme.outer is not None:
        scales = scales * rows.outer_scales.double() ** (-1 if scheme.outer.divides else 1)
    if not scheme.has_zeros:
        return torch.tensor(scheme.format.values, dtype=torch.float64)[rows.codes.long()] * scales
    zeros = rows.zeros.double()[:, group]
    if scheme.zero_kind != "offset":
        return (rows.codes - zeros) * scales
    return rows.codes * scales + zeros * (rows.outer_offsets if scheme.outer else 1)


def decoded(target, scheme, dtype, config=None):
    """What an identity brings out of the kernel, and the exact weights."""
    if config is None:
        config = "wgmma tokens=128 channels=64"
        if target.hardware.offers(TCGEN05):
            config = "tcgen05 tokens=128 channels=128 strips=2 persistent"
        elif not target.hardware.has_wgmma:
            config = "mma tokens=32 channels=16"
    rows = every_code(scheme)
    w = from_source(Source(scheme, (), N, K, [[rows]]), dtype, target.device)
    for stored, given in zip(next(w._blocks()), rows, strict=True):
        assert stored is given or stored.cpu().double().equal(given.double())
    identity = torch.eye(K, dtype=dtype, device=target.device)
    return pm.linear(identity, w, out_dtype=F32, config=config).T.cpu(), exact_weights(scheme, rows)


def assert_within(ulps, dtype, seen, exact):
    info = torch.finfo(dtype)
    ulp = info.eps * 2.0 ** (torch.frexp(exact.abs().clamp(min=info.tiny)).exponent - 1).double()
    assert ((seen - exact).abs() / ulp).max() <= ulps


def one_card_each(target, dtype):
    """Halves the simulated compiles. A decoder differs between cards only in bf16's wrappers."""
    if target.simulated and target.hardware.has_wgmma == (dtype == F16):
        pytest.skip("the other simulated card takes this dtype")


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_with_scales_of_xs_type_a_weight_is_rounded_once(kernel_target, format, dtype):
    one_card_each(kernel_target, dtype)
    seen, exact = decoded(kernel_target, scheme(format, 64, dtype), dtype)
    assert_within(1.5 if format == "nf4" else 0.5, dtype, seen, exact)  # a table is rounded too


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", SCHEMES)
def test_any_weight_is_within_two_ulp(kernel_target, name, dtype):
    one_card_each(kernel_target, dtype)
    assert_within(2, dtype, *decoded(kernel_target, SCHEMES[name], dtype))


@pytest.mark.parametrize(
    ("name", "dtype", "ulps"),
    [
        ("int4, zeros", F16, 0.001),
        ("int3, zeros, 48", BF16, 0.001),
        ("nvfp4", F16, 0.001),
        ("mxfp4", BF16, 0),
        ("int8, e4m3", BF16, 0),
        ("table of 5", BF16, 1),
        ("Q4_K", F16, 2),
        ("int5, offsets, 16", BF16, 2),
    ],
    ids=str,
)
def test_scaled_sums(kernel_target, name, dtype, ulps):
    one_card_each(kernel_target, dtype)
    assert_within(ulps, dtype, *decoded(kernel_target, SCHEMES[name], dtype, SCALE_SUMS))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("int3, zeros, 48", BF16), ("Q4_K", BF16), ("nvfp4", F16), ("table of 2", F16)],
    ids=str,
)
def test_scratch_holds_the_weights(kernel_target, name, dtype):
    assert_within(2, dtype, *decoded(kernel_target, SCHEMES[name], dtype, SCRATCH))


@pytest.mark.parametrize("name", ["Q4_K", "table of 5"])
def test_decoders_and_epilogues_go_together(kernel_target, name):
    rows = every_code(SCHEMES[name])
    w = from_source(Source(SCHEMES[name], (), N, K, [[rows]]), BF16, kernel_target.device)
    identity = torch.eye(K, dtype=BF16, device=kernel_target.device)[:8]
    y, sums = pm.linear(
        identity, w, epilogue=lambda acc: (acc, acc.sigmoid().sum(-1)), out_dtype=F32
    )
    assert_within(2, BF16, y.T.cpu(), exact_weights(SCHEMES[name], rows)[:, :8])
    torch.testing.assert_close(sums, y.sigmoid().sum(-1))


@pytest.mark.parametrize("format", ["nf4", "int8", "fp8"])
def test_e4m3_scales_stay_on_the_fast_path(simulate, format):
    simulate("sm_90")
    dense = torch.randn(16, 256, generator=seeded()).half() / 50
    assert not pm.quantize(dense, format, group_size=32, scale_dtype=E4M3)._layout.wide_scales


def test_a_small_weight_beside_a_huge_scale(kernel_target):
    codes = torch.full((1, 256), 7, dtype=torch.uint8, device=kernel_target.device)
    scales = torch.tensor([[1.0, 2048.0]], dtype=F16, device=codes.device)
    w = pm.pack(codes, "fp8_e5m2", scales=scales, group_size=128)
    x = torch.eye(1, 256, dtype=F16, device=codes.device)
    assert pm.linear(x, w, out_dtype=F32).item() == 7 * 2.0**-16
