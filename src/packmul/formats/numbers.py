"""The number types that a code can stand for."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format(ABC):
    """What unsigned codes of `bits` bits mean, before any scale."""

    name: str
    bits: int
    usual_group_size: int | None
    _: KW_ONLY
    usual_scale_dtype: torch.dtype | None = None  # None: that of the dense weight

    @property
    @abstractmethod
    def values(self) -> tuple[float, ...]:
        """Lists each code's value. A code past the end, or with no finite value, is no weight."""

    @property
    def max_code(self) -> int:
        return len(self.values) - 1

    def __str__(self) -> str:
        return self.name

    @cached_property
    def largest(self) -> float:
        """Returns the greatest magnitude of a value."""
        return max(abs(value) for value in self.values if math.isfinite(value))

    @cached_property
    def uses_every_code(self) -> bool:
        return len(self.values) == 1 << self.bits and all(map(math.isfinite, self.values))

    def table_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns `values` as a tensor with no copy from the host, which would break a capture."""
        if device.type == "cpu":
            return torch.tensor(self.values, dtype=dtype, device=device)
        return self._computed_table(device, dtype)

    def _computed_table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.stack([torch.full((), v, dtype=dtype, device=device) for v in self.values])


@dataclass(frozen=True)
class IntegerFormat(Format):
    """`code - zero`. Only these take zero points or offsets."""

    levels: int

    @property
    def default_zero(self) -> int:
        return self.levels // 2

    @cached_property
    def values(self) -> tuple[float, ...]:
        return tuple(float(code - self.default_zero) for code in range(self.levels))


@dataclass(frozen=True)
class FloatFormat(Format):
    """A sign, an exponent with IEEE's bias and subnormals, and a mantissa."""

    mantissa_bits: int
    reserved: int = 0  # the highest magnitudes, which stand for Inf or NaN

    @property
    def exponent_bias(self) -> int:
        return (1 << self.bits - self.mantissa_bits - 2) - 1

    @cached_property
    def values(self) -> tuple[float, ...]:
        one, sizes = 1 << self.mantissa_bits, []
        for magnitude in range((1 << self.bits - 1) - self.reserved):
            exponent, mantissa = divmod(magnitude, one)
            fraction = mantissa / one + (exponent > 0)
            sizes.append(math.ldexp(fraction, max(exponent, 1) - self.exponent_bias))
        sizes += [math.nan] * self.reserved
        return (*sizes, *(-size for size in sizes))

    def _computed_table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        # A magnitude at the top of float16's mantissa differs only in the exponent's bias.
        magnitudes = torch.arange(1 << self.bits - 1, dtype=torch.int16, device=device)
        sizes = (magnitudes << 10 - self.mantissa_bits).view(torch.float16).to(dtype)
        sizes *= 2.0 ** (15 - self.exponent_bias)
        return torch.cat([sizes, -sizes])


@dataclass(frozen=True)
class TableFormat(Format):
    """Any values that float32 holds."""

    table: tuple[float, ...]

    @property
    def values(self) -> tuple[float, ...]:
        return self.table

    def __str__(self) -> str:
        if self.name in FORMATS:
            return self.name
        return f"{self.name} ({' '.join(f'{value:.3g}' for value in self.table)})"


# The quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(IntegerFormat(f"int{bits}", bits, 128, levels=1 << bits) for bits in range(1, 9)),
        IntegerFormat("ternary", 2, 128, levels=3),
        FloatFormat("fp8", 8, None, mantissa_bits=3, reserved=1),
        FloatFormat("fp8_e5m2", 8, None, mantissa_bits=2, reserved=4),
        FloatFormat("fp6", 6, 128, mantissa_bits=2),
        FloatFormat("fp4", 4, 128, mantissa_bits=1),
        FloatFormat("mxfp8", 8, 32, 3, reserved=1, usual_scale_dtype=torch.float8_e8m0fnu),
        FloatFormat("mxfp4", 4, 32, 1, usual_scale_dtype=torch.float8_e8m0fnu),
        FloatFormat("nvfp4", 4, 16, 1, usual_scale_dtype=torch.float8_e4m3fn),
        TableFormat("nf4", 4, 64, _NF4),
    )
}
