"""One CTA's tensor memory: 128 lanes by 512 columns of 32 bits, with who last touched what.

An address has the lane in bits 31..16 and the column in bits 15..0. No instruction moves fewer
than 16 lanes, so records are kept for *bands* of 16 lanes by one column.
"""

from typing import NamedTuple

import numpy as np

from ptxsim.clocks import AGENT_MASK
from ptxsim.faults import Deadlock, Race, TensorMemoryMisuse
from ptxsim.lanes import Array
from ptxsim.machine import Cta, Warp
from ptxsim.tensor_order import Access

LANES, COLUMNS, BAND = 128, 512, 16
ALL_BANDS = slice(0, LANES // BAND, 1)


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16, address & 0xFFFF


class _Allocation(NamedTuple):
    columns: int
    stamp: int


class TensorMemory:
    def __init__(self, cta: Cta) -> None:
        self.cta = cta
        self.may_allocate = True
        self._data = np.zeros((LANES // BAND, BAND, COLUMNS), np.uint32)
        self._writes = np.zeros((LANES // BAND, COLUMNS), np.int64)
        self._reads: dict[int, Array] = {}  # by agent
        self._allocations: dict[int, _Allocation] = {}  # by first column
        self._last_size = COLUMNS
        cta.at_exit.append(self._check_nothing_is_left)

    def allocate(self, columns: int, stamp: int) -> int:
        """It takes the highest columns, which exposes a kernel that assumes an address of 0."""
        if not self.may_allocate:
            raise TensorMemoryMisuse("an allocation after tcgen05.relinquish_alloc_permit")
        if columns not in (32, 64, 128, 256, 512):
            raise TensorMemoryMisuse(f"an allocation of {columns} columns: not 32, 64, ... or 512")
        if columns > self._last_size:
            raise TensorMemoryMisuse(
                f"an allocation of {columns} columns after one of {self._last_size}: none may grow"
            )
        for start in range(COLUMNS - columns, -1, -columns):
            if self._holder(start) is None:
                self._allocations[start], self._last_size = _Allocation(columns, stamp), columns
                return start
        raise Deadlock(f"{self.cta.name} has no {columns} free columns of tensor memory")

    def check_idle(self, address: int, columns: int, access: Access) -> None:
        if address not in self._allocations or self._allocations[address].columns != columns:
            raise TensorMemoryMisuse(
                f"{self.cta.name} has no allocation of {columns} columns at {address:#x} to free"
            )
        self._check_writable("release", ALL_BANDS, slice(address, address + columns), access)

    def free(self, address: int) -> None:
        columns = self._allocations.pop(address).columns
        for records in (self._writes, *self._reads.values()):
            records[:, address : address + columns] = 0

    def read(self, bands: slice, column: int, count: int, access: Access) -> Array:
        """Returns [lanes, count] words."""
        columns = self._locate(column, count, access.warp)
        writes = self._writes[bands, columns]
        if not writes.all():
            place = self._place(bands, columns, writes == 0)
            raise TensorMemoryMisuse(f"read of {place}, which has never been written")
        self._check("read", self._writes, bands, columns, access)
        agent = access.stamp & AGENT_MASK
        if agent not in self._reads:
            self._reads[agent] = np.zeros_like(self._writes)
        self._reads[agent][bands, columns] = access.stamp
        return self._data[bands, :, columns].copy().reshape(-1, count)

    def write(self, bands: slice, column: int, words: Array, access: Access) -> None:
        count = words.shape[1]
        columns = self._locate(column, count, access.warp)
        self._check_writable("write", bands, columns, access)
        self._writes[bands, columns] = access.stamp
        self._data[bands, :, columns] = words.reshape(-1, BAND, count)

    def _holder(self, column: int) -> int | None:
        """The first column of the allocation that holds a column."""
        for start, allocation in self._allocations.items():
            if start <= column < start + allocation.columns:
                return start
        return None

    def _locate(self, column: int, count: int, warp: Warp) -> slice:
        at = column
        while at < column + count:
            if (start := self._holder(at)) is None:
                raise TensorMemoryMisuse(
                    f"access to column {at} of the tensor memory of {self.cta.name}, "
                    "which is not allocated"
                )
            columns, stamp = self._allocations[start]
            if not warp.clock.knows(stamp):
                raise TensorMemoryMisuse(
                    f"column {at} of the tensor memory of {self.cta.name} may not yet have been "
                    f"allocated by {warp.cluster.agents.describe(stamp)}"
                )
            at = start + columns
        return slice(column, column + count)

    def _check_writable(self, verb: str, bands: slice, columns: slice, access: Access) -> None:
        for records in (self._writes, *self._reads.values()):
            self._check(verb, records, bands, columns, access)

    def _check(
        self, verb: str, records: Array, bands: slice, columns: slice, access: Access
    ) -> None:
        stamps, are_writes = records[bands, columns], records is self._writes
        if (stamp := access.first_unordered(stamps, are_writes)) is not None:
            place = self._place(bands, columns, stamps == stamp)
            raise Race(f"{verb} of {place}, which {access.explain(stamp, are_writes)}")

    def _place(self, bands: slice, columns: slice, where: Array) -> str:
        band, column = np.argwhere(where)[0]
        lane = BAND * range(LANES // BAND)[bands][band]
        return (
            f"lane {lane}, column {columns.start + column} of the tensor memory of {self.cta.name}"
        )

    def _check_nothing_is_left(self) -> None:
        for columns, stamp in self._allocations.values():
            raise TensorMemoryMisuse(
                f"{self.cta.name} exits without freeing {columns} columns of tensor memory, "
                f"allocated by {self.cta.cluster.agents.describe(stamp)}"
            )
