"""Describes sm80.cuh: the `mma` pipeline."""

import torch

from packmul.kernels.gemm.base import Kernel, require

_MMA_SYNC = """\
DEVICE void mma_sync(MmaSum* d, const u32* a, const u32* b) {{
  asm("mma.sync.aligned.m16n8k{k}.row.col.{sum}.{a}.{b}.{sum}"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+{r}"(d[0]), "+{r}"(d[1]), "+{r}"(d[2]), "+{r}"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""


def mma_sync(k: int, sums: str, a: str, b: str) -> str:
    """Returns the wrapper of the instruction for these PTX types."""
    return _MMA_SYNC.format(k=k, sum=sums, a=a, b=b, r="f" if sums == "f32" else "r")


class MmaKernel(Kernel):
    ENTRY, FUNCTION = "sm80.cuh", "packmul_mma"

    def _configure(self) -> None:
        require(self.config.tokens % 8 == 0, "tokens must be a multiple of 8")
        self.widens_operands = self.types.x == torch.float8_e4m3fn and not self.hardware.has_fp8

    def _loop_registers(self) -> int:
        config = self.config
        open_groups = (1 + (self.decoder.sum_groups == self.weight_tile.steps)) * self.scales_sums
        sums = config.tokens // 2 * (1 + open_groups)
        fragments = (8 if config.tokens > 8 else 4) * (3 if self.widens_operands else 1)
        m16_tile = sums + self.decoder.registers + fragments
        # ptxas loads a pair of steps for all tokens at once, and spills rather than not.
        return config.strips * m16_tile + config.tokens // 2 + 36

    def _instruction_source(self) -> str:
        if self.widens_operands:
            return mma_sync(16, "f32", "f16", "f16")
        return mma_sync(256 // self.types.x_bits, *self._operand_types())
