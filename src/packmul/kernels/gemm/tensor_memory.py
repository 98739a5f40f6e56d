"""Divides a block's tensor memory between the sums and the decoded weights."""

from typing import NamedTuple

COLUMNS = 512  # of an SM, each with 32 bits in each of 128 lanes
MIN_OPERAND_SLOTS = 2  # one is filled while another is multiplied

_MAX_OPERAND_SLOTS = 8  # the ring in shared memory hides the long latencies
_ALIGNMENT = 32  # also the least that can be allocated
_BARRIER_BYTES = 16  # for each slot: full and empty


class ColumnMap(NamedTuple):
    """Slots of sums, and then of operands. Each of those holds one block of K."""

    sum_slots: int
    sum_slot_columns: int
    operand_slots: int
    operand_slot_columns: int  # 0 if they lie in shared memory

    @property
    def operands_column(self) -> int:
        return self.sum_slots * self.sum_slot_columns

    @property
    def used(self) -> int:
        return self.operands_column + self.operand_slots * self.operand_slot_columns

    @property
    def allocated(self) -> int:
        """The hardware hands out powers of two."""
        return 1 << (self.used - 1).bit_length()

    @property
    def shared_bytes(self) -> int:
        """For the allocation's address, and then the barriers."""
        return _BARRIER_BYTES * (1 + self.sum_slots + self.operand_slots)


def plan_columns(tokens: int, operand_columns: int, most_sum_slots: int) -> ColumnMap:
    """The sums get as many slots as the fewest operands leave room for, and those the rest."""
    sums = tokens + -tokens % _ALIGNMENT
    sum_slots = min(most_sum_slots, (COLUMNS - MIN_OPERAND_SLOTS * operand_columns) // sums)
    if not operand_columns:  # in shared memory, each slot more would shorten the loaders' rings
        return ColumnMap(sum_slots, sums, MIN_OPERAND_SLOTS, 0)
    operand_slots = min(_MAX_OPERAND_SLOTS, (COLUMNS - sum_slots * sums) // operand_columns)
    return ColumnMap(sum_slots, sums, operand_slots, operand_columns)
