"""Divides a CTA's tensor memory between the sums and the decoded weights, for sm100.cuh."""

from typing import NamedTuple

from packmul.kernels.gemm.shared_memory import BARRIER_BYTES, MIN_STAGES

COLUMNS = 512  # of an SM, each with 32 bits in each of 128 lanes

_MAX_OPERAND_STAGES = 8  # the stages in shared memory hide the long latencies
_ALIGNMENT = 32  # also the least that can be allocated


class TensorMemory(NamedTuple):
    """Stages of sums come first, and then those of operand A, which hold a k-tile each."""

    sum_stages: int
    sum_stage_columns: int
    operand_stages: int
    operand_stage_columns: int  # 0 if they lie in shared memory

    @property
    def operands_column(self) -> int:
        return self.sum_stages * self.sum_stage_columns

    @property
    def used(self) -> int:
        return self.operands_column + self.operand_stages * self.operand_stage_columns

    @property
    def allocated(self) -> int:
        """The hardware hands out powers of two."""
        return 1 << (self.used - 1).bit_length()

    @property
    def shared_bytes(self) -> int:
        """Shared memory holds the allocation's address, and then the barriers."""
        return BARRIER_BYTES * (1 + self.sum_stages + self.operand_stages)


def plan_tensor_memory(tokens: int, operand_columns: int, max_sum_stages: int) -> TensorMemory:
    """The sums get as many stages as the fewest operands leave room for, and those the rest."""
    sums = tokens + -tokens % _ALIGNMENT
    sum_stages = min(max_sum_stages, (COLUMNS - MIN_STAGES * operand_columns) // sums)
    if not operand_columns:  # in shared memory, each stage more would cost the loaders theirs
        return TensorMemory(sum_stages, sums, MIN_STAGES, 0)
    operand_stages = min(_MAX_OPERAND_STAGES, (COLUMNS - sum_stages * sums) // operand_columns)
    return TensorMemory(sum_stages, sums, operand_stages, operand_columns)
