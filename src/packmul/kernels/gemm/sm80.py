"""Describes mma.cuh."""

import torch

from packmul.kernels.gemm.base import Kernel, require

_INSTRUCTION = """\
DEVICE void {name}(MmaSum* d, const u32* a, const u32* b) {{
  asm("mma.sync.aligned.m16n8k{k}.row.col.{sum}.{a}.{b}.{sum}"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+{r}"(d[0]), "+{r}"(d[1]), "+{r}"(d[2]), "+{r}"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""


def plain_instruction(name: str, k: int, sums: str, a: str, b: str) -> str:
    return _INSTRUCTION.format(name=name, k=k, sum=sums, a=a, b=b, r="f" if sums == "f32" else "r")


class MmaKernel(Kernel):
    NAME = "mma"

    @property
    def widens_fp8(self) -> bool:
        return self.types.x == torch.float8_e4m3fn and not self.hardware.has_fp8

    def _loop_registers(self) -> int:
        config = self.config
        open_groups = (1 + (self.weight_tile.groups == self.weight_tile.steps)) * self.scales_sums
        sums = config.tokens // 2 * (1 + open_groups)
        fragments = (8 if config.tokens > 8 else 4) * (3 if self.widens_fp8 else 1)
        strip = sums + self.decoder.registers + fragments
        # ptxas loads a pair of steps for all tokens at once, and spills rather than not.
        return config.strips * strip + config.tokens // 2 + 36

    def _check_pipeline(self) -> None:
        require(self.config.tokens % 8 == 0, "tokens must be a multiple of 8")

    def _instruction_source(self) -> str:
        sums, a, b = self._operand_types()
        if self.widens_fp8:
            return (
                plain_instruction("mma_f16", 16, sums, "f16", "f16")
                + f"constexpr bool kE5M2Weights = {str(a == 'e5m2').lower()};\n"
                + '#include "gemm/widen.cuh"\n'
            )
        return plain_instruction("mma", 32 // self.types.x.itemsize, sums, a, b)
