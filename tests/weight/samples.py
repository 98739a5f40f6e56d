"""Random quantized matrices, with values worked out apart from packmul."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

import packmul as pm

BITS = {"int4": 4, "int8": 8}

# All GPUs share one layout, so where no kernel runs, one simulated and one real GPU are enough.
on_each_device = pytest.mark.parametrize(
    "target",
    [
        "cpu",
        pytest.param("sim-sm80", marks=pytest.mark.sim),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)

# Every value of every option, and every layout of the CPU.
each_kind = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            {"format": format, "group_size": size, "dtype": dtype, "zeros": zeros},
            id=f"{format}-{size or 'row'}-{str(dtype)[6:]}{'-zeros' * zeros}",
        )
        for format, size, dtype, zeros in [
            ("int4", 128, torch.bfloat16, False),
            ("int4", 32, torch.float16, True),
            ("int8", 64, torch.float32, True),
            ("int8", None, torch.bfloat16, False),
        ]
    ],
)


@dataclass(frozen=True)
class Sample:
    format: str
    group_size: int | None
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    @property
    def values(self) -> Tensor:
        """The matrix in float64."""
        k = self.codes.shape[1]
        group = torch.arange(k) // (self.group_size or k)
        zeros = 2 ** (BITS[self.format] - 1) if self.zeros is None else self.zeros[:, group]
        return (self.codes.double() - zeros) * self.scales.double()[:, group]

    def pack(self, device: torch.device | str = "cpu") -> pm.Weight:
        return pm.pack(
            self.codes.to(device),
            self.format,
            scales=self.scales.to(device),
            zeros=None if self.zeros is None else self.zeros.to(device),
            group_size=self.group_size,
        )


def sample(
    n: int,
    k: int,
    format: str = "int4",
    group_size: int | None = 128,
    dtype: torch.dtype = torch.bfloat16,
    zeros: bool = False,
    seed: int = 0,
) -> Sample:
    generator, levels = torch.Generator().manual_seed(seed), 2 ** BITS[format]
    groups = -(-k // (group_size or k))

    def codes(columns: int) -> Tensor:
        return torch.randint(levels, (n, columns), generator=generator, dtype=torch.uint8)

    sizes = (0.5 + torch.rand(n, groups, generator=generator)) / levels
    scales = sizes.where(codes(groups) % 2 == 0, -sizes).to(dtype)
    return Sample(format, group_size, codes(k), scales, codes(groups) if zeros else None)


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def values_of(w: pm.Weight) -> Tensor:
    return w.dequantize(torch.float64).cpu()


def assert_product(y: Tensor, x: Tensor, values: Tensor, bias: Tensor | None = None) -> None:
    """Allows each weight 2 ulp of x's dtype, float32 sums, and one rounding of the result."""
    wide = x.detach().cpu().double()
    offset = 0 if bias is None else bias.detach().cpu().double()
    expected = wide @ values.T + offset
    # The weights' errors are independent, so they add as squares.
    allowed = 4 * torch.finfo(x.dtype).eps * (wide.square() @ values.square().T).sqrt()
    allowed += 2.0**-21 * (wide.abs() @ values.abs().T)
    allowed += torch.finfo(y.dtype).eps * expected.abs().clamp(min=torch.finfo(y.dtype).tiny)
    assert y.shape == expected.shape
    error = (y.detach().cpu().double() - expected).abs()
    assert (error <= allowed).all(), f"up to {(error / allowed).max():.3g} times the allowed error"
