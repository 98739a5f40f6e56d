"""Floating-point formats: bits -> values, and values -> correctly rounded bits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxsim.lanes import Array

_CODES = np.arange(1 << 16, dtype=np.uint32)
_NAN8 = 0x7F

# Formats without infinities: bits of exponent and of mantissa.
_FINITE_FORMATS = {"e4m3": (4, 3), "e3m2": (3, 2), "e2m3": (2, 3), "e2m1": (2, 1)}
SUB_BYTE_BITS = {"e3m2": 6, "e2m3": 6, "e2m1": 4}


def _finite_values(exponent_bits: int, mantissa_bits: int) -> Array:
    """The top exponent holds numbers, but for the one NaN of e4m3."""
    one, bias = 1 << mantissa_bits, (1 << exponent_bits - 1) - 1
    exponent, mantissa = np.divmod(np.arange(one << exponent_bits), one)
    magnitudes = np.ldexp(mantissa / one + (exponent > 0), np.maximum(exponent, 1) - bias)
    magnitudes[_NAN8:] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


with np.errstate(invalid="ignore"):
    _F16 = _CODES.astype(np.uint16).view(np.float16).astype(np.float32)

# The float32 value of every code.
VALUES: dict[str, Array] = {
    "f16": _F16,
    "bf16": (_CODES << 16).view(np.float32),
    "e5m2": _F16[::256].copy(),
    **{name: _finite_values(*bits) for name, bits in _FINITE_FORMATS.items()},
    "ue8m0": np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(np.float32),
}


def _round_to_odd(values: Array) -> Array:
    """To float32, keeping in the last bit that something was lost. Rounding that again to a
    narrower format gives what one rounding would have."""
    nearest = values.astype(np.float32)
    inexact = nearest != values
    if 1 not in inexact.tobytes():
        return nearest
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values))
    odd: Array = (toward_zero | inexact).view(np.float32)
    return odd


def _canonical(codes: Array, values: Array) -> Array:
    """Arithmetic of up to 32 bits produces one NaN only: every bit but the sign is set."""
    nan = values != values
    if 1 in nan.tobytes():
        codes[nan] = np.iinfo(codes.dtype).max >> 1
    return codes


def _to_f16(values: Array) -> Array:
    return _canonical(values.astype(np.float16).view(np.uint16), values)


def _to_f32(values: Array) -> Array:
    return _canonical(values.astype(np.float32).view(np.uint32), values)


# Ties go to even by adding just under half a unit, or half a unit if the kept part is odd.
_BF16_BIAS = (0x7FFF + (_CODES & 1)).astype(np.uint32)


def _to_bf16(values: Array) -> Array:
    if values.dtype != np.float32:
        values = _round_to_odd(values)
    rounded = values.view(np.uint32) + _BF16_BIAS.take(values.view(np.uint16)[1::2])
    return _canonical(rounded.view(np.uint16)[1::2].copy(), values)


def to_minifloat(values: Array, name: str) -> Array:
    """Rounds to the nearest finite value, ties to even, as `cvt.rn.satfinite` does. A NaN gets
    the last positive code, which in six bits or four is the largest number."""
    sign = len(VALUES[name]) // 2
    finite = VALUES[name][:sign][np.isfinite(VALUES[name][:sign])]
    midpoints = (finite[:-1] + finite[1:]) / 2
    below = np.searchsorted(midpoints, np.abs(values), side="left")
    above = np.searchsorted(midpoints, np.abs(values), side="right")
    codes = np.where(below % 2 == 0, below, above) | np.signbit(values) * sign
    return np.where(np.isnan(values), sign - 1, codes).astype(np.uint8)


def to_ue8m0(values: Array, up: bool, saturates: bool) -> Array:
    """Rounds magnitudes to powers of two. What is too large becomes NaN, unless it saturates."""
    powers, magnitudes = np.append(VALUES["ue8m0"][:-1], np.inf), np.abs(values)
    if up:
        codes = np.searchsorted(powers, magnitudes, side="left")
    else:
        codes = np.searchsorted(powers, magnitudes, side="right") - 1
    return np.where(np.isnan(values), 255, codes.clip(0, 255 - saturates)).astype(np.uint8)


@dataclass(frozen=True)
class Format:
    """A packed pair decodes to 64 values, and those of one lane are neighbours."""

    decode: Callable[[Array], Array]
    encode: Callable[[Array], Array]  # to nearest, ties to even
    smallest_normal: float
    largest: float

    def round(self, values: Array, mode: str) -> Array:
        """Encodes under any of PTX's rounding modes. Not for pairs."""
        codes = self.encode(values)
        if mode == "rn":
            return codes
        nearest = self.decode(codes)
        # Codes of one sign are in order of magnitude, so a neighbour is one code away.
        outward = (values > 0) & (mode == "rp") | (values < 0) & (mode == "rm")
        too_large = (np.abs(nearest) > np.abs(values)) & ~outward
        too_small = (np.abs(nearest) < np.abs(values)) & outward
        directed: Array = codes - too_large + too_small
        return directed

    def flush(self, values: Array) -> Array:
        return np.where(np.abs(values) < self.smallest_normal, values * 0, values)


def _half_formats(name: str, encode: Callable[[Array], Array], tiny: float) -> dict[str, Format]:
    table = VALUES[name]
    largest = float(table[np.isfinite(table)].max())
    return {
        name: Format(table.take, encode, tiny, largest),
        name + "x2": Format(
            lambda bits: table.take(bits.view(np.uint16)),
            lambda values: encode(values).view(np.uint32),
            tiny,
            largest,
        ),
    }


def _native_format(value_type: type[np.floating], encode: Callable[[Array], Array]) -> Format:
    limits = np.finfo(value_type)
    return Format(
        lambda bits: bits.view(value_type), encode, float(limits.smallest_normal), float(limits.max)
    )


FORMATS = {
    **_half_formats("f16", _to_f16, 2.0**-14),
    **_half_formats("bf16", _to_bf16, 2.0**-126),
    "f32": _native_format(np.float32, _to_f32),
    "f32x2": _native_format(np.float32, lambda values: _to_f32(values).view(np.uint64)),
    "f64": _native_format(np.float64, lambda values: values.astype(np.float64).view(np.uint64)),
}
