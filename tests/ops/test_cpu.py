"""The three routes of the CPU: ATen's int4 kernel, its int8 kernel, and decoding in blocks."""

import os
import subprocess
import sys

import pytest
import torch

import packmul as pm
from packmul.formats import FLOAT_DTYPES
from packmul.layouts.panels import native_width
from packmul.ops import cpu
from tests.weight.memory import peak_bytes
from tests.weight.samples import assert_product, each_kind, randn, sample

each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


def uses_aten(w, tokens=1, dtype=torch.bfloat16):
    return cpu.uses_aten(w._layout, dtype, dtype, tokens, batch_invariant=False)


def test_aten_serves_few_tokens_of_symmetric_bfloat16():
    int4, int8 = sample(64, 576).pack(), sample(64, 576, "int8", None).pack()
    assert uses_aten(int4) == (native_width() is not None)
    assert uses_aten(int8)
    assert not any(uses_aten(w, tokens=1000) for w in (int4, int8))
    assert not any(uses_aten(w, dtype=torch.float16) for w in (int4, int8))
    assert not uses_aten(sample(64, 576, zeros=True).pack())


@each_kind
@each_dtype
def test_products_match_the_reference(kind, dtype):
    for n, k in [(1, 1), (64, 576), (70, 333), (130, 4104)]:
        s, bias = sample(n, k, **kind), randn(n, dtype=dtype) / 8
        w = s.pack()
        for m in (0, 1, 5, 130):
            x = randn(m, k, dtype=dtype)
            assert_product(pm.linear(x, w), x, s.values)
            assert_product(pm.linear(x, w, bias), x, s.values, bias)


@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("k", [31, 96, 512, 576])
def test_an_identity_returns_the_weights_exactly(format, group_size, k):
    s = sample(70, k, format, group_size)
    w, identity = s.pack(), torch.eye(k, dtype=torch.bfloat16)
    assert pm.linear(identity, w).T.equal(s.values.bfloat16())
    in_small_batches = torch.cat([pm.linear(x, w) for x in identity.split(63)])
    assert in_small_batches.T.equal(s.values.bfloat16())


@each_kind
def test_strides_of_x_and_out_do_not_matter(kind):
    s, wide = sample(64, 64, **kind), randn(64, 130)
    w = s.pack()
    for x in [wide[:3, 1:65], wide[:, :3].T, wide[:1, :64].expand(3, -1), wide[:3, :128:2]]:
        out = torch.full((64, 5), torch.nan, dtype=torch.bfloat16)
        assert_product(pm.linear(x, w, out=out[:, 1:4].T), x, s.values)
        assert out[:, ::4].isnan().all()
    misaligned = wide.flatten()[1:129].view(2, 64)
    expected = pm.linear(misaligned.clone(), w)
    assert pm.linear(misaligned, w, out=misaligned).equal(expected)


@each_kind
def test_a_float32_result_is_never_rounded_narrower(kind):
    s, x = sample(64, 256, **kind), randn(3, 256)
    assert_product(pm.linear(x, s.pack(), out_dtype=torch.float32), x.float(), s.values)


@each_kind
def test_a_nan_stays_in_its_token(kind):
    s, x = sample(70, 100, **kind), randn(6, 100)
    x[::2, -1] = torch.nan
    y = pm.linear(x, s.pack())
    assert y[::2].isnan().all()
    assert_product(y[1::2], x[1::2], s.values)


@each_kind
@each_dtype
def test_a_token_has_the_same_bits_in_any_batch(kind, dtype):
    layer = pm.Linear(sample(70, 1000, **kind).pack(), randn(70), batch_invariant=True)
    x = randn(200, 1000, dtype=dtype)
    whole = layer(x)
    for rows in (slice(1), slice(3, 19), slice(127, 191)):
        assert layer(x[rows]).equal(whole[rows])


@pytest.mark.parametrize(("format", "group_size"), [("int4", 32), ("int8", None)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_past_the_range_of_their_dtype_do_not_overflow(format, group_size, dtype):
    s, largest = sample(64, 64, format, group_size, dtype), torch.finfo(dtype).max
    s.scales[::2] = largest
    x = (randn(2, 64, dtype=torch.float64) / largest**0.75).to(dtype)
    assert_product(pm.linear(x, s.pack()), x, s.values)


@each_kind
@pytest.mark.parametrize("tokens", [1, 130])
def test_no_dense_copy_is_made(kind, tokens):
    w, x = torch.cat([sample(128, 2048, **kind).pack()] * 32), randn(tokens, 2048)
    assert peak_bytes(x.device, lambda: pm.linear(x, w)) < w.numel()


@pytest.mark.skipif(native_width() != 64, reason="needs AVX-512, to step down from")
def test_the_narrower_panels_of_avx2_work(pytestconfig):
    script = """
import packmul as pm
from tests.weight.samples import assert_product, randn, sample
s, x = sample(70, 576), randn(5, 576)
assert_product(pm.linear(x, s.pack()), x, s.values)
print(s.pack()._layout.width)
"""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath) == b"32\n"
