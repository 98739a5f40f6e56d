"""Global memory: ranges of the host's own memory, at their own addresses."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ptxsim.faults import DependentLaunchViolation, Misaligned, OutOfBounds
from ptxsim.lanes import Array

_WIDEST_ACCESS = 16
_Part = TypeVar("_Part")


def checked_span(addresses: Array, width: int) -> tuple[int, int]:
    """The first byte and the end of some accesses, each of which must be naturally aligned."""
    values = addresses.tolist()
    if reduce(operator.or_, values) % width:
        odd = next(value for value in values if value % width)
        raise Misaligned(f"address {odd:#x} is not a multiple of {width}")
    return min(values), max(values) + width


class Region:
    def __init__(self, start: int, nbytes: int, name: str, writable: bool, constant: bool) -> None:
        self.start, self.end = start, start + nbytes
        self.name, self.writable, self.constant = name, writable, constant
        # The view is rounded out so that an aligned access is one row of a reshaped array.
        self.base = start - start % _WIDEST_ACCESS
        size = self.end - self.base + -self.end % _WIDEST_ACCESS
        host = memoryview((ctypes.c_uint8 * size).from_address(self.base))
        self.data: Array = np.frombuffer(host, np.uint8)
        self.present: Array | None = None  # for each byte of `data`, if the region has gaps

    def view(self, start: int, end: int) -> Array:
        part = slice(start - self.base, end - self.base)
        if self.present is not None:
            self._check_present(self.present[part])
        return self.data[part]

    def strided(self, start: int, end: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        part = slice(start - self.base, end - self.base)
        if self.present is not None:
            self._check_present(as_strided(self.present[part], shape, strides))
        return as_strided(self.data[part], shape, strides)

    def rows(self, addresses: Array, width: int) -> tuple[Array, Array]:
        """The region in rows of `width` bytes, and the rows of some aligned addresses."""
        rows = (addresses - self.base) // width
        if self.present is not None:
            self._check_present(self.present.reshape(-1, width)[rows])
        return self.data.reshape(-1, width), rows

    def check_permission(self, write: bool, early: bool) -> None:
        if write and not self.writable:
            raise OutOfBounds(f"write to {self.name}, which is read-only")
        if early and (write or not self.constant):
            raise DependentLaunchViolation(
                f"{'write to' if write else 'read of'} {self.name} before griddepcontrol.wait"
            )

    def _check_present(self, present: Array) -> None:
        if not present.all():
            raise OutOfBounds(f"access to a gap between the elements of {self.name}")


class Memory:
    """The memory that a kernel may touch. The caller keeps it alive for the launch."""

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def map(
        self,
        address: int,
        nbytes: int,
        name: str = "memory",
        writable: bool = True,
        constant: bool = False,
    ) -> None:
        """Maps host memory. Ranges may overlap; an access must fit in one that allows it.

        `constant` memory is not written by the kernel before this one, so a dependent launch
        may read it before `griddepcontrol.wait`.
        """
        if nbytes < 0 or (nbytes and address <= 0):
            raise ValueError(f"cannot map {name}: address={address:#x}, nbytes={nbytes}")
        if nbytes:
            self.regions.append(Region(address, nbytes, name, writable, constant))

    def map_strided(
        self,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        name: str = "memory",
        constant: bool = False,
    ) -> None:
        """Maps a strided array of bytes, and not the gaps between them."""
        if 0 in shape:
            return
        nbytes = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        self.map(address, nbytes, name, constant=constant)
        dense = 1  # the bytes that the dimensions so far cover without a gap
        for step, size in sorted(zip(strides, shape, strict=True)):
            dense += (size - 1) * step if step <= dense else 0
        if dense < nbytes:
            region = self.regions[-1]
            region.present = np.zeros(len(region.data), np.bool_)
            as_strided(region.present[address - region.base :], shape, strides)[...] = True

    def view(self, start: int, end: int, write: bool, early: bool) -> Array:
        """A range of bytes. `early` is true until the kernel before is known to be over."""
        return self.find(start, end, write, early, lambda region: region.view(start, end))

    def find(
        self, start: int, end: int, write: bool, early: bool, cut: Callable[[Region], _Part]
    ) -> _Part:
        """Cuts an access out of the first region that allows it, and has no gap in its way."""
        refusal: Exception | None = None
        for region in self.regions:
            if region.start <= start and end <= region.end:
                try:
                    part = cut(region)
                    region.check_permission(write, early)
                except (OutOfBounds, DependentLaunchViolation) as fault:
                    refusal = refusal if isinstance(refusal, DependentLaunchViolation) else fault
                else:
                    return part
        raise refusal or OutOfBounds(
            f"{'write' if write else 'read'} of {end - start} bytes at {self.describe(start)}"
        )

    def _rows(self, addresses: Array, width: int, write: bool, early: bool) -> tuple[Array, Array]:
        start, end = checked_span(addresses, width)
        return self.find(start, end, write, early, lambda region: region.rows(addresses, width))

    def describe(self, address: int) -> str:
        if not self.regions:
            return f"{address:#x}, with nothing mapped"
        near = min(self.regions, key=lambda r: max(r.start - address, address - r.end + 1))
        return f"offset {address - near.start} of {near.name} ({near.end - near.start} bytes)"

    def load(self, addresses: Array, width: int, early: bool) -> Array:
        """Returns `width` bytes for each address."""
        try:
            table, rows = self._rows(addresses, width, False, early)
        except OutOfBounds:
            if len(addresses) == 1:
                raise
            # The lanes may be in different regions. If not, this finds the one to blame.
            return np.concatenate([self.load(one, width, early) for one in addresses[:, None]])
        return table.take(rows, axis=0)

    def store(self, addresses: Array, data: Array, early: bool) -> None:
        width = data.shape[1]
        try:
            table, rows = self._rows(addresses, width, True, early)
        except OutOfBounds:
            if len(addresses) == 1:
                raise
            for one, row in zip(addresses[:, None], data[:, None], strict=True):
                self.store(one, row, early)
        else:
            table[rows] = data
