"""Global memory: ranges of the host's own memory, at their own addresses."""

import ctypes
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ptxsim.faults import DependentLaunchViolation, Misaligned, OutOfBounds
from ptxsim.lanes import Array

_WIDEST_ACCESS = 16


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
        self, address: int, shape: Sequence[int], strides: Sequence[int], name: str = "memory"
    ) -> None:
        """Maps a strided array of bytes, and not the gaps between them."""
        if 0 in shape:
            return
        nbytes = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        self.map(address, nbytes, name)
        dense = 1  # the bytes that the dimensions so far cover without a gap
        for step, size in sorted(zip(strides, shape, strict=True)):
            dense += (size - 1) * step if step <= dense else 0
        if dense < nbytes:
            region = self.regions[-1]
            region.present = np.zeros(len(region.data), np.bool_)
            as_strided(region.present[address - region.base :], shape, strides)[...] = True

    def find(self, start: int, end: int, write: bool, early: bool) -> Region:
        """The region for an access. `early` is true until the kernel before is known to be over."""
        refusal: Exception | None = None
        for region in self.regions:
            if region.start <= start and end <= region.end:
                if write and not region.writable:
                    refusal = OutOfBounds(f"write to {region.name}, which is read-only")
                elif early and (write or not region.constant):
                    refusal = DependentLaunchViolation(
                        f"{'write to' if write else 'read of'} {region.name} "
                        "before griddepcontrol.wait"
                    )
                else:
                    return region
        raise refusal or OutOfBounds(
            f"{'write' if write else 'read'} of {end - start} bytes at {self.describe(start)}"
        )

    def describe(self, address: int) -> str:
        if not self.regions:
            return f"{address:#x}, with nothing mapped"
        near = min(self.regions, key=lambda r: max(r.start - address, address - r.end + 1))
        return f"offset {address - near.start} of {near.name} ({near.end - near.start} bytes)"

    def load(self, addresses: Array, width: int, early: bool) -> Array:
        """Returns `width` bytes for each address."""
        try:
            region = self.find(*checked_span(addresses, width), False, early)
            table, rows = region.rows(addresses, width)
        except OutOfBounds:
            if len(addresses) == 1:
                raise
            # The lanes may be in different regions. If not, this finds the one to blame.
            return np.concatenate([self.load(one, width, early) for one in addresses[:, None]])
        return table.take(rows, axis=0)

    def store(self, addresses: Array, data: Array, early: bool) -> None:
        width = data.shape[1]
        try:
            region = self.find(*checked_span(addresses, width), True, early)
            table, rows = region.rows(addresses, width)
        except OutOfBounds:
            if len(addresses) == 1:
                raise
            for one, row in zip(addresses[:, None], data[:, None], strict=True):
                self.store(one, row, early)
        else:
            table[rows] = data
