"""Describes scaled.cuh, with sm120's block-scaled MMA or with the stand-in for any GPU."""

from packmul.kernels.gemm.base import require
from packmul.kernels.gemm.setmaxnreg import ReallocatingKernel
from packmul.kernels.gemm.sm80 import MmaKernel, plain_instruction

_INSTRUCTION = """\
DEVICE void mma_block_scale(float* d, const u32* a, const u32* b, u32 a_scales, u16 a_byte,
                            u32 b_scales, u16 b_byte, u16 b_lane) {{
  asm("mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale.scale_vec::{scales}X"
      ".f32.{a}.{b}.f32.{scale} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}},"
      " {{%0, %1, %2, %3}}, %10, {{%11, %12}}, %13, {{%14, %15}};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
        "r"(a_scales), "h"(a_byte), "h"(u16(0)), "r"(b_scales), "h"(b_byte), "h"(b_lane));
}}
"""

_RECEIVING_WARPS = 8  # with a warpgroup of loaders, these start with 168 registers a thread
_PREFETCH_REGISTERS = 48  # ptxas keeps about eight ldmatrix in flight, and may spill to do so


class BlockScaledKernel(MmaKernel):
    """What the two share."""

    @property
    def widens_fp8(self) -> bool:
        return False

    @property
    def step_scales(self) -> int:
        """That one MMA takes for each row."""
        return self.weight_tile.groups // self.weight_tile.steps

    def _main_loop(self) -> str:
        return "gemm/scaled.cuh"

    def _constants(self) -> dict[str, int | bool]:
        return {**super()._constants(), "kStepScales": self.step_scales}

    def _strip_registers(self) -> int:
        return self.config.tokens // 2 + self.decoder.registers

    def _scale_registers(self) -> int:
        return self.scale_words * -(-self.config.tokens // 32)


class ScaledMmaKernel(BlockScaledKernel, ReallocatingKernel):
    NAME = "mma_scaled"
    USES_TMA = True

    def _registers_wanted(self) -> int:
        suits = self.math_warps == _RECEIVING_WARPS and self.config.occupancy == 1
        return self.registers_needed + _PREFETCH_REGISTERS if suits else 0

    def _loop_registers(self) -> int:
        # Codes that fill their cells are their own fragments.
        fragments = 8 * (self.weight_tile.scheme.format.bits < self.types.x_bits)
        strips = self.config.strips * (self._strip_registers() + fragments)
        return strips + self._scale_registers() + 48

    def _check_pipeline(self) -> None:
        hardware = self.hardware
        require(self.types.x_scales == "block_scaled", "mma_scaled needs block-scaled activations")
        require(hardware.has_block_scaled_mma, f"{hardware.name} offers no block-scaled mma.sync")
        super()._check_pipeline()

    def _instruction_source(self) -> str:
        _, a, b = self._operand_types()
        wrapper = _INSTRUCTION.format(
            k=256 // self.types.x_bits,
            kind="mxf4nvf4" if b == "e2m1" else "mxf8f6f4",
            scales=self.step_scales,
            a=a,
            b=b,
            scale="ue4m3" if self.step_scales == 4 else "ue8m0",
        )
        return wrapper + '#include "gemm/scaled_operands.cuh"\n'


class WideningMmaKernel(BlockScaledKernel):
    """The `mma` pipeline for a weight that is laid out for block-scaled MMAs."""

    def _loop_registers(self) -> int:
        fragments = 2 * 4 * 16 // self.types.x_bits  # of two steps
        strips = self.config.strips * (self._strip_registers() + fragments)
        return strips + self._scale_registers() + self.config.tokens // 2 + 64

    def _instruction_source(self) -> str:
        _, a, b = self._operand_types()
        codes = {"e2m1": "SmallFloat<4, 1>", "e4m3": "SmallFloat<8, 3>", "e5m2": "SmallFloat<8, 2>"}
        return (
            plain_instruction("mma_bf16", 16, "f32", "bf16", "bf16")
            + '#include "numbers/block_scaled.cuh"\n'
            + f"using WeightCode = {codes[a]};\nusing TokenCode = {codes[b]};\n"
            + '#include "gemm/scaled_widen.cuh"\n'
        )
