"""Follows elements through reshapes, transposes, slices and broadcasts.

An index along a dimension is a number in mixed radix. Each of its digits moves along one axis of
the underlying tensor, so a view only regroups, reorders or drops digits.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

TOKENS = 2**31 - 1
"""Stands for M in sizes and steps. It is a prime, so no other size divides it or splits it."""

Shape = tuple[int, ...]


class Unfusable(NotImplementedError):
    """The function is valid torch, but no kernel can follow it."""


class Digit(NamedTuple):
    size: int
    axis: int
    step: int  # along the axis; 0 repeats an element


Dim = tuple[Digit, ...]
"""The most significant digit first. A dimension of size 1 has none."""


@dataclass(frozen=True)
class View:
    dims: tuple[Dim, ...]
    starts: tuple[int, ...]  # of the first element, along each axis

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        dims = (_dim(size, axis, 1) for axis, size in enumerate(shape))
        return cls(tuple(dims), (0,) * len(shape))

    @property
    def shape(self) -> Shape:
        return tuple(_size(dim) for dim in self.dims)

    @property
    def digits(self) -> Dim:
        return tuple(digit for dim in self.dims for digit in dim)

    def reshape(self, shape: Sequence[int]) -> Self:
        rest = list(merged(self.digits))
        return replace(self, dims=tuple(_take(rest, size) for size in shape))

    def permute(self, order: Sequence[int]) -> Self:
        return replace(self, dims=tuple(self.dims[i] for i in order))

    def expand(self, shape: Sequence[int]) -> Self:
        padded = ((),) * (len(shape) - len(self.dims)) + self.dims
        dims = (dim or _dim(size, 0, 0) for dim, size in zip(padded, shape, strict=True))
        return replace(self, dims=tuple(dims))

    def slice(self, dim: int, start: int, size: int, step: int) -> Self:
        (digit, *others) = merged(self.dims[dim])
        if others or digit.size % TOKENS == 0:
            raise Unfusable("it slices the tokens, or a dimension that was merged from several")
        starts = list(self.starts)
        starts[digit.axis] += start * digit.step
        taken = _dim(size, digit.axis, step * digit.step)
        return replace(self.with_dim(dim, taken), starts=tuple(starts))

    def split_off(self, dim: int, count: int) -> tuple[Self, Dim]:
        """Removes the least significant digits of a dimension, which together count to `count`."""
        rest = list(merged(self.dims[dim]))
        return self.with_dim(dim, _take(rest, self.shape[dim] // count)), tuple(rest)

    def halve(self, dim: int) -> tuple[Self, Digit]:
        """Removes the most significant bit of a dimension."""
        rest = list(merged(self.dims[dim]))
        (bit,) = _take(rest, 2)
        return self.with_dim(dim, tuple(rest)), bit

    def with_dim(self, dim: int, digits: Dim) -> Self:
        return replace(self, dims=(*self.dims[:dim], digits, *self.dims[dim + 1 :]))


def pair_digits(a: Dim, b: Dim) -> Iterator[tuple[Digit, Digit]]:
    """Splits two dimensions of one size until their digits match."""
    left, right = list(merged(a)), list(merged(b))
    while left:
        size = min(left[0].size, right[0].size)
        yield _take(left, size)[0], _take(right, size)[0]


def merged(digits: Iterable[Digit]) -> Dim:
    """Joins neighbours that count on along one axis."""
    result: list[Digit] = []
    for digit in digits:
        if result and result[-1][1:] == (digit.axis, digit.size * digit.step):
            digit = digit._replace(size=result.pop().size * digit.size)
        result.append(digit)
    return tuple(result)


def resolve(size: int, m: int) -> int:
    """Returns what a size or a step comes to for `m` tokens."""
    return size // TOKENS * m if size and size % TOKENS == 0 else size


def size_text(size: int) -> str:
    if size == 0 or size % TOKENS:
        return str(size)
    return "M" if size == TOKENS else f"{size // TOKENS} * M"


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(size_text, shape))}]"


def _dim(size: int, axis: int, step: int) -> Dim:
    return () if size == 1 else (Digit(size, axis, step),)


def _size(dim: Dim) -> int:
    return math.prod(digit.size for digit in dim)


def _take(digits: list[Digit], size: int) -> Dim:
    """Removes a dimension of `size` from the front of `digits`."""
    taken = []
    while size != 1:
        digit = digits.pop(0)
        if size and digit.size > size and digit.size % size == 0:
            lower = digit.size // size
            digits.insert(0, digit._replace(size=lower))
            digit = Digit(size, digit.axis, digit.step * lower)
        elif size == 0 or size % digit.size:
            raise Unfusable("its shape cuts across rows")
        taken.append(digit)
        size //= digit.size
    return tuple(taken)
