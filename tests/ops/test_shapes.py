"""Any M, N and K, with any strides."""

import pytest
import torch

import packmul as pm
from tests.reference import (
    HALF_DTYPES,
    assert_close,
    assert_exact,
    guarded_linear,
    normal,
    random_codes,
    small_integers,
)

ODD_SHAPES = [
    (48, 10944, 64),
    (48, 7392, 32),
    (48, 7392, None),
    (80, 576, 128),
    (80, 96, 128),
    (2880, 2880, 32),
    (4104, 256, 128),
    (1, 1, 128),
    (7, 131, 32),
]


@pytest.mark.parametrize(
    ("n", "k", "group_size", "dtype"),
    [(*shape, HALF_DTYPES[i % 2]) for i, shape in enumerate(ODD_SHAPES)],
    ids=str,
)
def test_odd_shapes(target, n, k, group_size, dtype):
    if target.simulated:  # the same edges, with less between them
        n, k = min(n, n % 128 + 128), min(k, k % 128 + 512)
    codes = random_codes(n, k, dtype, group_size=group_size)
    w, dense = codes.pack(target.device), codes.dense()
    for m in (3,) if target.simulated else (1, 3, 17, 70, 300):
        x = normal(m, k, dtype=dtype)
        assert_close(guarded_linear(x.to(target.device), w), x, dense)


@pytest.mark.parametrize("n", [16, 32, 64])
@pytest.mark.parametrize("k", [16, 32, 64])
def test_tiny_shapes_with_every_small_m(target, n, k):
    dtype = HALF_DTYPES[(n + k) // 16 % 2]
    codes = random_codes(n, k, dtype, exact=True)
    w, dense = codes.pack(target.device), codes.dense()
    for m in range(1 + (n + k) // 16 % 4, 18, 4) if target.simulated else range(1, 18):
        x = small_integers(m, k, dtype=dtype)
        assert_exact(guarded_linear(x.to(target.device), w), x, dense)


@pytest.mark.parametrize("leading", [(0,), (2, 0), (), (2, 3), (1, 2, 1)])
def test_leading_dimensions(target, leading):
    codes = random_codes(24, 128, torch.bfloat16, exact=True)
    x = small_integers(*leading, 128, dtype=torch.bfloat16)
    y = pm.linear(x.to(target.device), codes.pack(target.device))
    assert y.shape == (*leading, 24)
    assert_exact(y, x, codes.dense())


VIEWS = {
    "columns": lambda x: x[:5, 128:256],
    "misaligned": lambda x: x[:5, 1:129],
    "transposed": lambda x: x[:128, :5].T,
    "expanded": lambda x: x[3, :128].expand(5, 128),
    "every other column": lambda x: x[:5, :256:2],
    "every other row": lambda x: x[:10:2, :128],
    "uneven rows": lambda x: x.view(32, 4, 264)[:2, :3, :128],
    "overlapping rows": lambda x: x.as_strided((5, 128), (8, 1)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_x(target, view):
    codes = random_codes(24, 128, torch.float16, exact=True)
    x = VIEWS[view](small_integers(128, 264, dtype=torch.float16).to(target.device))
    assert_exact(pm.linear(x, codes.pack(target.device)), x, codes.dense())


@pytest.mark.parametrize(
    "view", [name for name in VIEWS if name not in ("expanded", "overlapping rows")]
)
def test_strided_out(target, view):
    codes = random_codes(128, 64, torch.float16, exact=True)
    frame = torch.full((128, 264), torch.nan, dtype=torch.float16, device=target.device)
    out = VIEWS[view](frame)
    x = small_integers(*out.shape[:-1], 64, dtype=torch.float16)
    assert pm.linear(x.to(target.device), codes.pack(target.device), out=out) is out
    assert_exact(out, x, codes.dense())
    assert frame.isnan().sum() == frame.numel() - out.numel()


def test_out_may_be_x(target):
    codes = random_codes(256, 256, torch.float16, exact=True)
    x = small_integers(9, 256, dtype=torch.float16)
    y = x.to(target.device, copy=True)
    assert_exact(pm.linear(y, codes.pack(target.device), out=y), x, codes.dense())


def test_an_output_past_two_to_the_31(cuda):
    codes = random_codes(32768, 128, torch.bfloat16, exact=True)
    x = small_integers(65537, 128, dtype=torch.bfloat16)
    y = pm.linear(x.to(cuda), codes.pack(cuda))
    rows = [0, 32767, 32768, 65535, 65536]
    assert_exact(y[rows], x[rows], codes.dense())


@pytest.mark.parametrize("config", [None, "mma tokens=8 channels=64"])
def test_rows_two_to_the_30_apart(cuda, config):
    codes = random_codes(128, 128, torch.float16, exact=True)
    storage = torch.empty(2**31 + 256, dtype=torch.float16, device=cuda)
    x, out = (storage.as_strided((3, 128), (2**30, 1), start) for start in (0, 128))
    x.copy_(small_integers(3, 128, dtype=torch.float16))
    w = codes.pack(cuda)
    assert_exact(pm.linear(x, w, config=config), x, codes.dense())
    assert_exact(pm.linear(x.contiguous(), w, out=out, config=config), x, codes.dense())


def test_a_repeated_call_takes_new_addresses_and_is_still_checked(kernel_target):
    device, dtype = kernel_target.device, torch.bfloat16
    for seed in range(3):
        codes = random_codes(21, 136, dtype, exact=True, seed=seed)
        x = small_integers(2 * 136 + 1, dtype=dtype, seed=seed).to(device)
        bias, w = small_integers(21, dtype=dtype, seed=seed).to(device), codes.pack(device)
        rows = (x[1:] if seed == 2 else x[:-1]).view(2, 1, 136)  # the last is misaligned
        assert_exact(pm.linear(rows, w, bias), rows, codes.dense(), bias)
    rows = rows.clone()
    with pytest.raises(ValueError, match="bias has shape"):
        pm.linear(rows, w, bias[1:].clone())
    with pytest.raises(ValueError, match="for experts"):
        pm.linear(rows, torch.stack([w, w]), bias)
    assert pm.linear(rows.requires_grad_(), w, bias).requires_grad
