"""A register is an array of 32 lanes; a set of lanes is a Python int with one bit for each."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A register holds a contiguous array of unsigned integers, or of booleans for a predicate.
# Arrays are replaced and never changed in place, so registers and warps can share them.
Registers = list[Array]

WARP_SIZE = 32
ALL_LANES = (1 << WARP_SIZE) - 1
LANE = np.arange(WARP_SIZE, dtype=np.uint32)

# All ones is a NaN in every floating format that has one, from e4m3 to f64.
POISON = 0xFF


def unsigned(bits: int) -> np.dtype[Any]:
    """How a register of this width is stored."""
    return np.dtype(np.bool_ if bits == 1 else f"u{bits // 8}")


@lru_cache(maxsize=4096)
def broadcast(value: int, bits: int) -> Array:
    return np.full(WARP_SIZE, value & ((1 << bits) - 1), unsigned(bits))


@lru_cache(maxsize=4096)
def as_predicate(lanes: int) -> Array:
    return (lanes >> LANE & 1).astype(np.bool_)


@lru_cache(maxsize=4096)
def as_indices(lanes: int) -> Array:
    return np.flatnonzero(as_predicate(lanes))


@lru_cache(maxsize=4096)
def _pack(flags: bytes) -> int:
    return sum(1 << lane for lane, flag in enumerate(flags) if flag)


def where_true(predicate: Array) -> int:
    return _pack(predicate.tobytes())


def select(values: Array, lanes: int) -> Array:
    """The values of the given lanes only."""
    return values if lanes == ALL_LANES else values[as_indices(lanes)]


def spread(values: Array, lanes: int) -> Array:
    """The inverse of `select`; the other lanes get zeros."""
    if lanes == ALL_LANES:
        return values
    whole = np.zeros((WARP_SIZE, *values.shape[1:]), values.dtype)
    whole[as_indices(lanes)] = values
    return whole


def first(values: Array, lanes: int) -> int:
    """The value in the lowest of the given lanes."""
    return int(values.item((lanes & -lanes).bit_length() - 1))
