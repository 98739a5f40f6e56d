"""`quantize` for every format, kind of zero and kind of scale."""

import pytest
import torch

import packmul as pm
from packmul.formats import FLOAT_DTYPES, FORMATS, Scheme, table_format
from packmul.formats.grids import grid_for
from tests.weight.samples import on_each_device, randn, values_of
from tests.weight.variants import CODEBOOK, E4M3, E8M0, F16, F32, NUMBERS

OFFSETS = {"symmetric": False, "zero_kind": "offset"}
FLOAT_ZEROS = {"symmetric": False, "zero_kind": "float"}
OPTIONS = [
    *((format, {}) for format in [*FORMATS, CODEBOOK]),
    ("int1", OFFSETS),
    ("int2", FLOAT_ZEROS),
    ("int3", {"symmetric": False, "group_size": 48}),
    ("int4", {"scale_dtype": torch.int8, "group_size": 32, **OFFSETS}),
    ("int6", {"scale_dtype": torch.int8, "group_size": 16}),
    ("int4", {"scale_dtype": E4M3, "group_size": 16, "symmetric": False}),
    ("int8", {"scale_dtype": E8M0, "group_size": 32}),
    ("int8", {"group_size": None, **FLOAT_ZEROS}),
    ("fp8", {"scale_dtype": F32, "group_size": (32, 128)}),
    ("fp8", {"group_size": "tensor"}),
    ("nf4", {"scale_dtype": E4M3}),
]
each_option = pytest.mark.parametrize(("format", "options"), OPTIONS, ids=lambda v: str(v)[:60])


def relative_error(dense, format, **options):
    wide = dense.cpu().double()
    return float((values_of(pm.quantize(dense, format, **options)) - wide).norm() / wide.norm())


@pytest.mark.parametrize("format", [*FORMATS, CODEBOOK], ids=lambda f: str(f)[:8])
def test_each_element_gets_its_nearest_value_and_no_group_is_worse_than_absmax(format):
    dense, numbers = randn(64, 64, dtype=F32), NUMBERS[format][NUMBERS[format].isfinite()]
    dense[::4] **= 3
    w = pm.quantize(dense, format, group_size=None, scale_dtype=F32)

    def misses(scales):
        return (dense[..., None] - scales.double()[..., None] * numbers).abs().amin(2)

    found = (values_of(w) - dense).abs()
    torch.testing.assert_close(found, misses(next(w._blocks()).scales), rtol=0, atol=1e-5)
    plain = misses(dense.abs().amax(1, keepdim=True) / numbers.abs().max())
    assert (found.norm(dim=1) <= 1.001 * plain.norm(dim=1)).all()


# The least that any quantizer with these levels loses of a Gaussian (Max, 1960), at one scale.
@pytest.mark.parametrize(
    ("format", "options", "lost"),
    [
        ("int1", OFFSETS, 0.3634),
        ("int2", FLOAT_ZEROS, 0.1188),
        ("int3", OFFSETS, 0.03744),
        ("ternary", {}, 0.1902),
        (pm.Codebook([-1.51, -0.4528, 0.4528, 1.51]), {}, 0.1175),
    ],
)
def test_the_search_reaches_the_known_optimum(format, options, lost):
    error = relative_error(randn(8, 8192), format, group_size=None, **options)
    assert error**2 == pytest.approx(lost, rel=0.03)


@on_each_device
@each_option
def test_every_option_is_about_as_close_as_its_bits_allow(target, format, options):
    dense = randn(70, 300) / 50
    error = relative_error(dense.to(target.device), format, **options)
    precision = {"fp8": 6, "mxfp8": 6, "fp8_e5m2": 5, "fp6": 5, "ternary": 2, CODEBOOK: 2}
    assert error < 2.2 / 2 ** (precision.get(format) or FORMATS[format].bits)


@each_option
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_both_ends_of_the_range_and_zeros_stay_finite(format, options, dtype):
    info, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 130).double()
    for peak in (info.max, info.smallest_normal * 2**16, info.smallest_normal * info.eps, 0):
        dense = torch.stack([ramp, ramp.abs(), -ramp.abs(), 0 * ramp]).mul(peak).to(dtype)
        found = pm.quantize(dense, format, **options).dequantize().double()
        assert found.isfinite().all()
        if peak >= info.smallest_normal:
            assert (found - dense).norm() < 0.8 * dense.double().norm()
        if options.get("zero_kind") != "offset" or peak == 0:
            assert not found[3].any()


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "fp6", "fp4", "mxfp8", "mxfp4", "nf4"])
def test_a_formats_own_values_are_kept_exactly(format):
    dense = NUMBERS[format][NUMBERS[format].isfinite()] * torch.tensor([[1], [2.0**-9]])
    assert values_of(pm.quantize(dense.float(), format, group_size=None)).equal(dense)


@pytest.mark.parametrize("k", [64, 70, 16384])
@pytest.mark.parametrize("options", [{}, OFFSETS], ids=["symmetric", "offsets"])
def test_a_block_is_quantized_as_one_group(k, options):
    dense = randn(110, k, dtype=F32) * torch.arange(1, 111)[:, None]
    found = values_of(pm.quantize(dense, "int3", group_size=(48, 32), **options))
    for rows in (slice(48, 96), slice(96, 110)):
        for columns in (slice(32), slice((k - 1) // 32 * 32, k)):
            block = dense[rows, columns]
            alone = pm.quantize(block.reshape(1, -1), "int3", group_size=None, **options)
            torch.testing.assert_close(
                found[rows, columns], values_of(alone).view(block.shape), rtol=1e-5, atol=1e-4
            )


def test_a_tensors_one_scale_sees_an_outlier_that_a_sample_would_miss():
    dense = randn(300, 2048)
    dense[277, 1001] = -300
    w = pm.quantize(dense, "fp8", group_size="tensor")
    assert len(torch.cat([block.scales for block in w._blocks()]).unique()) == 1
    assert float(w.dequantize()[277, 1001]) == pytest.approx(-300, rel=0.07)


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
def test_a_table_may_have_any_size(size):
    dense = randn(8, 256, dtype=F16) / 50
    expected = relative_error(dense, pm.Codebook([-1, 0, 1]))
    assert relative_error(dense, pm.Codebook([-size, 0, size])) == pytest.approx(expected, rel=0.02)


def test_scales_that_would_all_vanish_are_refused():
    with pytest.raises(ValueError, match="reaches only 1e-12; with float16 scales, int4 needs"):
        pm.quantize(torch.full((4, 64), 1e-12), "int4", scale_dtype=F16)


def test_nvfp4_has_positive_scales_under_one_divisor():
    dense = randn(300, 2048, dtype=F16)
    blocks = list(pm.quantize(dense, "nvfp4")._blocks())
    divisors = torch.cat([block.outer_scales for block in blocks]).unique()
    assert divisors.tolist() == [pytest.approx(6 * 448 / float(dense.abs().max()))]
    assert all(block.scales.dtype == E4M3 and block.scales.float().min() > 0 for block in blocks)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("nf4", {"symmetric": False}, ValueError, "symmetric is False, but nf4 takes no zero"),
        ("int4", {"zero_kind": "float"}, ValueError, "needs symmetric=False"),
        ("int4", {"zero_kind": None}, ValueError, "zero_kind is None; it must be 'integer'"),
        ("int4", {"scale_dtype": "e4m3"}, TypeError, "scale_dtype is 'e4m3'; it must be"),
        ("int4", {"scale_dtype": F16}, ValueError, "with float16 scales, int4 ends at 524032"),
        ("int4", {"scale_dtype": E8M0, **OFFSETS}, ValueError, "with offsets they must be"),
        ("int4", {"group_size": (0, 128)}, ValueError, r"group_size is \(0, 128\)"),
        ("int4", {"group_size": (128, 8)}, ValueError, "multiple of 16"),
        ("int4", {"group_size": 2**40}, ValueError, "up to 1073741824"),
        ([-1, 1], {}, ValueError, r"format is \[-1, 1\]; .* or a Codebook"),
    ],
)
def test_a_bad_option_is_named(format, options, error, message):
    with pytest.raises(error, match=message):
        pm.quantize(torch.full((4, 64), 1e6), format, **options)


def test_layers_and_models_take_the_same_options():
    options = {"scale_dtype": torch.int8, "group_size": 32, **OFFSETS}
    dense = torch.nn.Linear(64, 8)
    expected = values_of(pm.quantize(dense.weight, "int5", **options))
    assert values_of(pm.Linear.from_dense(dense, "int5", **options).weight).equal(expected)
    assert values_of(pm.quantize_model(dense, "int5", **options).weight).equal(expected)


@pytest.mark.parametrize(
    "values",
    [FORMATS["nf4"].values, (1.0, -1.0), (3.0, 100.0, 7.0, 7.5), (0.0, 1e-6, 1e-3, 1.0, 1.0)],
)
def test_a_table_rounds_every_number_to_its_nearest_value(values):
    format = table_format(values)
    grid = grid_for(Scheme(format, None, torch.float32, False), torch.device("cpu"))
    table = torch.tensor(format.values).sort().values
    midpoints = table[:-1] / 2 + table[1:] / 2
    edges = [midpoints.nextafter(midpoints + side) for side in (-1, 0, 1)]
    far = torch.tensor([-torch.inf, -1e30, 1e30, torch.inf])
    steps = torch.cat([torch.linspace(-1.5, 1.5, 20_000) * format.largest, table, *edges, far])
    levels = grid.round(steps, torch.empty(0), torch.empty_like(steps))
    assert levels.equal(table[(steps[:, None] > midpoints).sum(1)])
    assert torch.tensor(format.values)[grid.codes(levels.clone(), torch.empty(0)).int()].equal(
        levels
    )
