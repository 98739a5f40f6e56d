"""What each code of each format stands for."""

import numpy as np
import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS, Outer, Scheme, get_format
from tests.weight.samples import on_each_device, values_of
from tests.weight.variants import CODEBOOK, E4M3, E8M0, F16, F32, NUMBERS

each_format = pytest.mark.parametrize("format", [*FORMATS, CODEBOOK], ids=lambda f: str(f)[:8])


@on_each_device
@each_format
def test_every_code_is_its_number_or_is_refused(target, format):
    numbers, device = NUMBERS[format], target.device
    scales = torch.tensor([[1.0], [-0.375]], device=device)

    def pack(codes):
        return pm.pack(
            codes.byte().expand(2, -1).to(device), format, scales=scales, group_size=None
        )

    usable = numbers.isfinite().nonzero()[:, 0]
    assert values_of(pack(usable)).equal(numbers[usable] * scales.cpu())
    for code in sorted(set(range(256)) - set(usable.tolist()))[:20]:
        with pytest.raises(ValueError, match=r"codes.*(must be from 0 to|stands for NaN or Inf)"):
            pack(torch.tensor([0, code]))


@each_format
def test_the_table_that_a_gpu_computes_is_the_listed_one(format):
    numbers = NUMBERS[format]
    table = get_format(format)._computed_table(torch.device("cpu"), F32)
    assert table[numbers.isfinite()].double().equal(numbers[numbers.isfinite()])


def test_nf4_holds_the_quantiles_of_a_normal_distribution():
    top = 1 - (1 / 30 + 1 / 32) / 2
    quantiles = torch.cat([torch.linspace(1 - top, 0.5, 8)[:-1], torch.linspace(0.5, top, 9)])
    values = torch.special.ndtri(quantiles.double())
    torch.testing.assert_close(NUMBERS["nf4"], values / values[-1], rtol=0, atol=1e-6)


def test_every_e8m0_scale_is_a_power_of_two():
    ones, exponents = torch.full((255, 32), 2, dtype=torch.uint8), torch.arange(255)[:, None]
    w = pm.pack(ones, "mxfp4", scales=exponents.byte())
    assert values_of(w).equal((2 ** (exponents.double() - 127)).expand(-1, 32))
    with pytest.raises(ValueError, match=r"scales\[254, 0\] is nan"):
        pm.pack(ones, "mxfp4", scales=exponents.byte() + 1)


@pytest.mark.parametrize(("count", "bits"), [(2, 1), (3, 2), (4, 2), (5, 3), (9, 4), (16, 4)])
def test_a_codebook_takes_as_few_bits_as_it_can(count, bits):
    w = pm.quantize(torch.ones(4, 64), pm.Codebook(range(count)))
    assert w.nbytes == 4 * (8 * bits + 4)


def test_a_codebook_is_a_value():
    books = [pm.Codebook(v) for v in ([0.1, 2], torch.tensor([0.1, 2]), np.array([0.1, 2]))]
    assert len({*books}) == 1
    assert eval(repr(books[0]), vars(pm)) == books[0] != pm.Codebook([2, 0.1])
    assert get_format(pm.Codebook(NUMBERS["nf4"])) == FORMATS["nf4"]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1.0], ValueError, "values has length 1; it must be from 2 to 16"),
        (range(17), ValueError, "values has length 17"),
        ([0, float("nan")], ValueError, r"values\[1\] is nan; it must be finite"),
        ([0, 1e39], ValueError, "must be finite in float32"),
        ([0, 1e-60], ValueError, "only zeros"),
        (torch.ones(2, 2), TypeError, r"values\[0\] is a list"),
        ([1, "2"], TypeError, r"values\[1\] is a str"),
        ("nf4", TypeError, "values is a str"),
    ],
)
def test_a_bad_codebook_is_refused(values, error, message):
    with pytest.raises(error, match=message):
        pm.Codebook(values)


@pytest.mark.parametrize(
    ("format", "fields", "message"),
    [
        ("int4", (24, F16, False), "group_size is 24"),
        ("int4", (32, torch.float64, False), "the scales are torch.float64"),
        ("fp8", (32, F16, True), "fp8 takes no zero points"),
        ("int4", (32, E8M0, True, "float"), "with float zero points they must be"),
        ("int4", (32, E4M3, True, "offset"), "with offsets they must be"),
        ("int4", (32, F16, True, "offset", Outer(None, F32)), "only if the scales are int8"),
        ("int4", (32, torch.int8, False), "int8 scales need outer scales"),
        ("int4", (32, F16, False, "integer", Outer(256, F16)), "no others take them"),
        ("int4", (32, F16, False, "integer", Outer(None, E4M3)), "the outer scales are"),
        ("nf4", (32, torch.int8, False, "integer", Outer(256, F16)), "nf4 takes no int8"),
        ("int4", (32, torch.int8, False, "integer", Outer(64, F16)), "multiple of 128"),
        ("int4", (48, torch.int8, False, "integer", Outer(256, F16)), "must divide 256"),
    ],
)
def test_a_scheme_that_no_kernel_takes_is_refused(format, fields, message):
    with pytest.raises(ValueError, match=message):
        Scheme(FORMATS[format], *fields)
