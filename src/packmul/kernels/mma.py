"""Describes mma.cuh."""

from collections.abc import Callable

from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.kernel import Kernel, Launch, require
from packmul.kernels.memory_map import Ring
from packmul.layouts.records import BLOCK_K
from packmul.runtime import Gpu

_INSTRUCTION = """\
DEVICE void mma(float* d, const u32* a, const u32* b) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{x}.{x}.f32"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""


class MmaKernel(Kernel):
    NAME = "mma"
    BULK_ACTIVATIONS = False

    def _loop_registers(self) -> int:
        config = self.config
        open_groups = (2 if self.record.groups == 8 else 1) if config.scale_sums else 0
        sums = config.tokens // 2 * (1 + open_groups)
        fragments = 8 if config.tokens > 8 else 4
        strip = sums + self.decoder.registers + fragments
        # ptxas loads a pair of steps for all tokens at once, and spills rather than not.
        return config.strips * strip + config.tokens // 2 + 36

    def _bind(self, gpu: Gpu, launch: Callable[[bytes], None], m: int, k: int) -> Launch:
        return lambda problem, x, x_stride: launch(problem)

    def _check_pipeline(self) -> None:
        require(self.config.tokens % 8 == 0, "tokens must be a multiple of 8")

    def _activation_ring(self) -> Ring:
        slot_k = self.config.parts * BLOCK_K
        return Ring(self.config.tokens * (2 * slot_k + 16), slot_k)

    def _instruction_source(self) -> str:
        return _INSTRUCTION.format(x=FLOAT_TYPES[self.types.x].ptx)
