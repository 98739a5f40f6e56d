"""Random problems, and their answers in float64. Shares no code with the library."""

from dataclasses import dataclass

import torch
from torch import Tensor

import packmul as pm

HALF_DTYPES = [torch.float16, torch.bfloat16]


@dataclass
class Codes:
    """The arguments of `pm.pack`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    bits: int = 4
    group_size: int | None = 128

    def pack(self, device) -> pm.Weight:
        return pm.pack(
            self.codes.to(device),
            f"int{self.bits}",
            scales=self.scales.to(device),
            zeros=None if self.zeros is None else self.zeros.to(device),
            group_size=self.group_size,
        )

    def rows(self, count) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[:count]
        return Codes(self.codes[:count], self.scales[:count], zeros, self.bits, self.group_size)

    def dense(self) -> Tensor:
        k = self.codes.shape[1]
        group = torch.arange(k) // (self.group_size or k)
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[:, group].double()
        return (self.codes.double() - zeros) * self.scales[:, group].double()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def random_codes(n, k, dtype, *, bits=4, group_size=128, zeros=False, exact=False, seed=0) -> Codes:
    """With `exact`, scales are powers of two, and every product with `small_integers` is exact."""
    generator, shape = seeded(seed), (n, -(-k // (group_size or k)))
    codes = torch.randint(2**bits, (n, k), generator=generator, dtype=torch.uint8)
    if exact:
        scales = 2.0 ** torch.randint(-3, 0, shape, generator=generator)
    else:
        scales = (torch.rand(shape, generator=generator) + 0.5) / 2**bits
    points = torch.randint(2**bits, shape, generator=generator, dtype=torch.uint8)
    return Codes(codes, scales.to(dtype), points if zeros else None, bits, group_size)


def small_integers(*shape, dtype, seed=1):
    return torch.randint(-4, 5, shape, generator=seeded(seed)).to(dtype)


def normal(*shape, dtype, seed=1):
    return torch.randn(shape, generator=seeded(seed)).to(dtype)


def product(x, dense, bias=None):
    y = x.cpu().double() @ dense.T
    return y if bias is None else y + bias.cpu().double()


def assert_exact(y, x, dense, bias=None):
    """For sums that float32 holds exactly, in any order."""
    torch.testing.assert_close(y.cpu(), product(x, dense, bias).to(y.dtype), rtol=0, atol=0)


def assert_close(y, x, dense, bias=None):
    """Allows each weight an independent error of 2 ulp, and the result one rounding."""
    expected = product(x, dense, bias)
    assert y.shape == expected.shape
    spread = product(x.double().square(), dense.square()).sqrt()
    weight_error = max(2 * torch.finfo(x.dtype).eps, 1e-5)
    out = torch.finfo(y.dtype)
    allowed = weight_error * spread + out.eps * (expected.abs() + out.smallest_normal)
    wrong = ~((y.cpu().double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} are wrong, the first at {wrong.nonzero()[0]}"


def guarded_linear(x, w, bias=None, *, out_dtype=None, **options):
    """`pm.linear` into a poisoned output, whose surroundings must stay untouched."""
    (m, _), n = x.shape, w.shape[0]
    frame = torch.full((m + 2, n + 16), torch.nan, dtype=out_dtype or x.dtype, device=x.device)
    out = frame[1:-1, 8:-8]
    y = pm.linear(x, w, bias, out=out, out_dtype=out_dtype, **options).clone()
    out.fill_(torch.nan)
    assert frame.isnan().all()
    return y
