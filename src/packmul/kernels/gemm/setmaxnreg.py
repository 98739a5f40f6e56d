"""Register reallocation: math warps take registers from the rest of their CTA with `setmaxnreg`."""

import functools
from abc import abstractmethod

from packmul.kernels.gemm.base import Kernel, require

MAX_MATH_REGISTERS = 232

_WARPGROUP_THREADS = 128  # which give or take registers together


class ReallocatingKernel(Kernel):
    """A kernel that may reallocate registers. Idle warps then fill up its last warpgroup."""

    @property
    def other_registers(self) -> int:
        """The registers that the threads outside the math warps need."""
        return 32

    @functools.cached_property
    def reallocates(self) -> bool:
        return self._registers_wanted() > self._register_limit(self.working_threads)

    @property
    def threads(self) -> int:
        working = self.working_threads
        return working + -working % _WARPGROUP_THREADS if self.reallocates else working

    @property
    def registers_available(self) -> int:
        if not self.reallocates:
            return super().registers_available
        takers, givers, pool = self._pool()
        return min(MAX_MATH_REGISTERS, (pool - givers * self.other_registers) // takers // 8 * 8)

    @abstractmethod
    def _registers_wanted(self) -> int:
        """If a math thread would have fewer registers than this, reallocating is worth it."""

    def _check_registers(self) -> None:
        require(
            self.registers_available >= self._register_limit(self.threads),
            "it wants more registers than a thread can have",
        )
        super()._check_registers()

    def _pool(self) -> tuple[int, int, int]:
        """Counts the warpgroups that take and that give, and the registers of a thread of each."""
        groups, takers = self.threads // _WARPGROUP_THREADS, self.math_warps // 4
        return takers, groups - takers, groups * self._register_limit(self.threads)

    def _params(self) -> dict[str, int | str]:
        params = super()._params()
        if self.reallocates:
            (takers, givers, pool), taken = self._pool(), self.registers_available
            params["kMathRegisters"] = taken
            params["kOtherRegisters"] = (pool - takers * taken) // givers // 8 * 8
        return params
