"""Math warps that take registers from the rest of their block, with `setmaxnreg`."""

import functools
from abc import abstractmethod

from packmul.kernels.gemm.base import Kernel, require

MOST_REGISTERS = 232  # that a math thread takes

_WARPGROUP_THREADS = 128  # which give or take registers together


class ReallocatingKernel(Kernel):
    """A block that donates is filled up with idle warps to whole warpgroups."""

    @property
    def donor_registers(self) -> int:
        """That the other warps need."""
        return 32

    @functools.cached_property
    def donates(self) -> bool:
        return self._registers_wanted() > self._register_limit(self.working_threads)

    @property
    def working_threads(self) -> int:
        return super().threads

    @property
    def threads(self) -> int:
        working = self.working_threads
        return working + -working % _WARPGROUP_THREADS if self.donates else working

    @property
    def registers_available(self) -> int:
        if not self.donates:
            return super().registers_available
        takers, donors, pool = self._pool()
        return min(MOST_REGISTERS, (pool - donors * self.donor_registers) // takers // 8 * 8)

    @abstractmethod
    def _registers_wanted(self) -> int:
        """With fewer than these it is worth taking the other warps'."""

    def _check_registers(self) -> None:
        require(
            self.registers_available >= self._register_limit(self.threads),
            "it wants more registers than a thread can have",
        )
        super()._check_registers()

    def _pool(self) -> tuple[int, int, int]:
        """The warpgroups that take and that give, and the registers of one thread from each."""
        groups, takers = self.threads // _WARPGROUP_THREADS, self.math_warps // 4
        return takers, groups - takers, groups * self._register_limit(self.threads)

    def _constants(self) -> dict[str, int | bool]:
        constants = super()._constants()
        if self.donates:
            (takers, donors, pool), taken = self._pool(), self.registers_available
            constants["kDonatesRegisters"] = True
            constants["kMathRegisters"] = taken
            constants["kLoaderRegisters"] = (pool - takers * taken) // donors // 8 * 8
        return constants
