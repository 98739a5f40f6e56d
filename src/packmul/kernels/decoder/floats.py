"""The floating-point types of kernels, as generated code names and spells them."""

from typing import NamedTuple

import torch


class FloatType(NamedTuple):
    cuda: str  # its struct in ptx/types.cuh
    mantissa_bits: int
    exponent_bias: int

    def power_of_two(self, exponent: int) -> int:
        """Returns the bits of `2**exponent`."""
        assert -self.exponent_bias < exponent <= self.exponent_bias
        return (self.exponent_bias + exponent) << self.mantissa_bits


FLOAT_TYPES = {
    torch.float16: FloatType("F16", 10, 15),
    torch.bfloat16: FloatType("BF16", 7, 127),
    torch.float32: FloatType("F32", 23, 127),
}


def pair(low: int, high: int | None = None) -> str:
    """Returns two 16-bit patterns as one constant."""
    return f"0x{low if high is None else high:04x}{low:04x}"
