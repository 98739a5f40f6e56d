"""Describes sm120.cuh: the `mma_scaled` pipeline, and its stand-in for any GPU."""

from packmul.kernels.gemm.base import require
from packmul.kernels.gemm.sm80 import MmaKernel, mma_sync

_MMA_BLOCK_SCALE = """\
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

_REALLOCATING_WARPS = 8  # with a warpgroup of loaders, these start with 168 registers a thread
_PREFETCH_REGISTERS = 48  # ptxas keeps about eight ldmatrix in flight, and may spill to do so


class BlockScaledKernel(MmaKernel):
    """What both ways of multiplying block-scaled operands share."""

    ENTRY, FUNCTION = "sm120.cuh", "packmul_mma_scaled"

    def _registers_with(self, fragments: int) -> int:
        """Counts the sums and the scales, and a decoder and `fragments` for each m16 tile."""
        tokens = self.config.tokens
        m16_tile = tokens // 2 + self.decoder.registers + fragments
        return self.config.strips * m16_tile + self.scale_words * -(-tokens // 32)


class ScaledMmaKernel(BlockScaledKernel):
    USES_TMA = True

    def _configure(self) -> None:
        hardware = self.hardware
        require(self.types.is_block_scaled, "mma_scaled needs block-scaled activations")
        require(hardware.has_block_scaled_mma, f"{hardware.name} offers no block-scaled mma.sync")
        super()._configure()

    def _loop_registers(self) -> int:
        # Codes that fill their cells are their own fragments.
        decodes = self.weight_tile.scheme.format.bits < self.types.x_bits
        return self._registers_with(8 * decodes) + 48

    def _registers_wanted(self) -> int:
        suits = self.math_warps == _REALLOCATING_WARPS and self.config.occupancy == 1
        return self.registers_needed + _PREFETCH_REGISTERS if suits else 0

    def _instruction_source(self) -> str:
        _, a, b = self._operand_types()
        scales = self.weight_tile.groups // self.weight_tile.steps  # of each row, in one MMA
        return _MMA_BLOCK_SCALE.format(
            k=256 // self.types.x_bits,
            kind="mxf4nvf4" if b == "e2m1" else "mxf8f6f4",
            scales=scales,
            a=a,
            b=b,
            scale="ue4m3" if scales == 4 else "ue8m0",
        )


class WideningMmaKernel(BlockScaledKernel):
    """The `mma` pipeline for a weight that is laid out for block-scaled MMAs."""

    def _configure(self) -> None:
        super()._configure()
        self.widens_operands = True

    def _loop_registers(self) -> int:
        fragments = 2 * 4 * 16 // self.types.x_bits  # of two steps
        return self._registers_with(fragments) + self.config.tokens // 2 + 64

    def _instruction_source(self) -> str:
        return mma_sync(16, "f32", "bf16", "bf16")
