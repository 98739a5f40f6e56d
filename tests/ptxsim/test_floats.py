"""ptxsim's number formats against torch's, over every code and every tie."""

import numpy as np
import pytest
import torch

from ptxsim.floats import FORMATS, VALUES, to_minifloat

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


@pytest.mark.parametrize("name", DTYPES)
def test_every_code_has_its_value(name):
    dtype = DTYPES[name]
    codes = torch.from_numpy(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}"))
    np.testing.assert_array_equal(VALUES[name], codes.view(dtype).float())


@pytest.mark.parametrize("name", DTYPES)
def test_values_on_and_beside_every_tie(name):
    finite = np.unique(VALUES[name][np.isfinite(VALUES[name])])
    ties = (finite[:-1] / 2 + finite[1:] / 2).astype(np.float32)
    values = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    codes = FORMATS[name].encode(values) if name in FORMATS else to_minifloat(values, name)
    expected = torch.from_numpy(values).to(DTYPES[name])
    np.testing.assert_array_equal(codes.view(np.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize(("name", "half_a_unit"), [("f16", 2.0**-11), ("bf16", 2.0**-8)])
def test_a_double_is_rounded_once(name, half_a_unit):
    """Through float32, both of these would become the tie, and round down."""
    values = 1 + half_a_unit + np.array([2.0**-40, -(2.0**-40)])
    form = FORMATS[name]
    assert form.decode(form.encode(values)).tolist() == [1 + 2 * half_a_unit, 1]
